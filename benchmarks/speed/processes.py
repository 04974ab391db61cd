"""Measures two processes against one: speed, bytes sent, and peak memory beside the plan's.

Ranks talk through gloo over the loopback interface, with one thread each. Sequences have 256 random
tokens, and the optimiser is Muon. Speed is on one batch of 32 at width 256, under DDP and FSDP2,
taking turns for five rounds. gloo has no true reduce-scatter, so under FSDP2 it sends more than the
plan says. Memory is the peak resident size over three steps, above that of a process which has
trained a tiny model. It needs Linux, and `make speed` leaves it out.
"""

import os
import re
import socket
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.multiprocessing

import loopfold
from benchmarks.measure import RandomTokens, peak_and_seconds, race
from benchmarks.record import argument_parser, record
from loopfold.config.overrides import ModelOptions, from_layout
from loopfold.config.recipe import Recipe
from loopfold.hardware import Hardware
from loopfold.launch import keep_freed_memory
from loopfold.training import step as update
from loopfold.training.distributed import parallel
from loopfold.training.distributed.group import ProcessGroup, world
from loopfold.training.distributed.shards import building_own_shards
from loopfold.training.step import Updater

VOCABULARY, CONTEXT = 4096, 256


def updater(layout, width, batch_size, shard=False, recompute=False):
    config = from_layout(layout, ModelOptions(context=CONTEXT), width, VOCABULARY)
    torch.manual_seed(0)
    with building_own_shards() if shard else nullcontext():
        model = loopfold.LanguageModel(config)
    model.trunk.recompute = recompute
    hardware = Hardware(torch.device("cpu"), torch.float32, shard)
    return Updater(RandomTokens(model), Recipe(batch_size=batch_size), hardware, batch_size)


def seconds_a_step(case):
    """Returns each way's seconds. While rank 0 steps alone, the other process waits."""
    keep_freed_memory()
    ranks, half = world(), case | {"batch_size": case["batch_size"] // 2}
    ddp, fsdp = updater(**case), updater(**case, shard=True)
    with outside_the_group():
        alone, unconnected = updater(**case), updater(**half)

    def step_outside(made, is_idle=False):
        if not is_idle:
            with outside_the_group():
                made.step(0, 1e-3)
        ranks.all_reduce_max(0)

    runs = {
        "one process": lambda: step_outside(alone, is_idle=not ranks.is_rank_zero),
        "DDP": lambda: ddp.step(0, 1e-3),
        "FSDP2": lambda: fsdp.step(0, 1e-3),
        "two halves that exchange nothing": lambda: step_outside(unconnected),
    }
    return race(runs, rounds=5, warm_up=1)


@contextmanager
def outside_the_group():
    with (
        mock.patch.object(update, "world", ProcessGroup),
        mock.patch.object(parallel, "world", ProcessGroup),
    ):
        yield


def sent_bytes(case):
    def written():
        return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])

    made = updater(**case)
    made.step(0, 1e-3)
    before = written()
    made.step(1, 1e-3)
    return written() - before


def peak_bytes(case):
    """Returns the peak above a process that has trained a tiny model, and so loaded its code."""
    updater("1-1x2e", 16, 2, case["shard"], case["recompute"]).step(0, 1e-3)

    def work():
        made = updater(**case)
        for step in range(3):  # DDP lays its buckets out anew for the second
            made.step(step, 1e-3)

    return peak_and_seconds(work)[0] * 2**20


def rank_process(rank, size, port, function, cases, results):
    if size > 1:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), **address)
    torch.set_num_threads(1)
    found = [function(case) for case in cases]
    if rank == 0:
        results.put(found)


def on(size, function, *cases):
    """Returns rank 0's `function(case)` for each case, in a group of `size` processes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(rank_process, (size, port, function, cases, results), size)
    return results.get()


def planned(case, processes):
    return loopfold.plan(processes=processes, context=CONTEXT, **case)


def speed():
    cases = [{"layout": one, "width": 256, "batch_size": 32} for one in ("4", "1-2x4e/2-1")]
    found = zip(cases, on(2, seconds_a_step, *cases), strict=True)
    return [case | {"seconds": seconds} for case, seconds in found]


def traffic():
    cases = [
        {"layout": f"1-2x{loops}e-1", "width": 128, "batch_size": 2, "shard": shard}
        for shard in (False, True)
        for loops in (2, 8)
    ]
    return [
        case | {"measured": sent, "planned": planned(case, 2)["sent_bytes_per_step"]}
        for case, sent in zip(cases, on(2, sent_bytes, *cases), strict=True)
    ]


def memory():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that what is freed leaves the process
    found = []
    for layout, width, rows, processes, shard, recompute in [
        ("4", 256, 8, 1, False, False),
        ("1-2x4e/2-1", 384, 8, 1, False, False),
        ("2x4e", 768, 4, 1, False, True),
        ("2x4e", 512, 4, 2, False, False),
        ("2x4e", 512, 4, 2, True, False),
        ("12", 512, 2, 2, True, False),
    ]:
        case = {"layout": layout, "width": width, "batch_size": rows}
        case |= {"shard": shard, "recompute": recompute}
        (peak,) = on(processes, peak_bytes, case)
        plan = planned(case, processes)["training_bytes_per_process"]
        found.append(case | {"processes": processes, "measured": peak, "planned": plan})
    return found


PARTS = {part.__name__: part for part in (speed, traffic, memory)}


def main():
    arguments = argument_parser(__doc__, only=PARTS).parse_args()
    record("processes", {name: PARTS[name]() for name in arguments.only}, arguments, threads=1)


if __name__ == "__main__":
    main()
