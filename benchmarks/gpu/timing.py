"""Defines a row of the GPU's table, and times and profiles work on the device."""

import os
from collections import Counter
from importlib.metadata import version
from importlib.util import find_spec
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


def hardware():
    """Returns a line that names the GPU and the versions that bear on its speed."""
    gpu = torch.cuda.get_device_properties(0)
    others = [f"{name} {version(name)}" for name in ("triton", "transformers") if find_spec(name)]
    return (
        f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB), {os.cpu_count()} CPU cores, "
        f"torch {torch.__version__}, {', '.join(others)}"
    )


def at_least(measure, value, target, form, detail=""):
    return Row(measure, form.format(value) + detail, f"≥ {form.format(target)}", value >= target)


def at_most(measure, value, target, form, detail=""):
    return Row(measure, form.format(value) + detail, f"≤ {form.format(target)}", value <= target)


def race(contestants, rounds, repeats=1, warm_up=2):
    """Returns a call's median seconds. A round makes `repeats` calls, then waits for the device."""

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
    """Prints one call's kernels, the slowest first. It slows later launches, so call it last."""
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
