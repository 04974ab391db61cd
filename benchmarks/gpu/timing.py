"""What the GPU benchmarks share: a row of the table, and fair timing."""

from collections import Counter
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import measure

DEVICE = torch.device("cuda", 0)
PROFILED_KERNELS = 45


class Row(NamedTuple):
    measure: str
    result: str
    target: str = ""  # on an H100
    met: bool | None = None


def at_least(measure, value, target, form, detail=""):
    return Row(measure, form.format(value) + detail, f"≥ {form.format(target)}", value >= target)


def at_most(measure, value, target, form, detail=""):
    return Row(measure, form.format(value) + detail, f"≤ {form.format(target)}", value <= target)


def race(contestants, rounds, repeats=1, warm_up=2):
    """Median seconds of a call. A round makes `repeats` calls, and then waits for the device."""

    def finished(function):
        def run():
            for _ in range(repeats):
                function()
            torch.cuda.synchronize()

        return run

    runs = {name: finished(function) for name, function in contestants.items()}
    seconds = {name: took / repeats for name, took in measure.race(runs, rounds, warm_up).items()}
    for name, took in seconds.items():
        print(f"{name}: {1000 * took:.3f} ms", flush=True)
    return seconds


def print_profile(name, function):
    """The kernels of one call, the slowest first. It slows later launches, so it comes last."""
    with profile(activities=[ProfilerActivity.CUDA]) as found:
        function()
        torch.cuda.synchronize()
    kernels = [event for event in found.key_averages() if event.self_device_time_total]
    times = Counter({(event.key, event.count): event.self_device_time_total for event in kernels})
    launches = sum(event.count for event in kernels)
    print(f"\n{name}: {times.total() / 1000:.2f} ms in {launches} kernels")
    for (kernel, count), microseconds in times.most_common(PROFILED_KERNELS):
        short = kernel.replace("at::native::", "").replace("(anonymous namespace)::", "")
        print(f"{microseconds / 1000:8.3f} ms {count:5}× {short:.130}", flush=True)
