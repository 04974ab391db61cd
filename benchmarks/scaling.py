"""Two processes against one: speed, bytes sent, and peak memory beside the plan's. Linux only."""

import argparse
import os
import re
import socket
import statistics
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.multiprocessing

import loopfold
from benchmarks.measure import peak_and_seconds
from loopfold.config.recipe import Recipe
from loopfold.jobs.configure import from_layout
from loopfold.jobs.options import ModelOptions
from loopfold.training.hardware import Hardware, keep_freed_memory
from loopfold.training.next_token import NextToken
from loopfold.training.objective import Objective
from loopfold.training.shards import keeping_own_parts
from loopfold.training.update import Updater

VOCABULARY, CONTEXT = 4096, 256


class RandomTokens(NextToken):
    def __init__(self, model):
        Objective.__init__(self)
        self.model = model

    def batch(self, step, rows):
        windows = torch.randint(VOCABULARY, (len(rows), CONTEXT + 1))
        return argparse.Namespace(windows=windows, loops=None)


def updater(layout, width, batch_size, shard=False, recompute=False):
    config = from_layout(layout, ModelOptions(context=CONTEXT), width, VOCABULARY)
    torch.manual_seed(0)
    with keeping_own_parts() if shard else nullcontext():
        model = loopfold.LanguageModel(config)
    model.trunk.recompute = recompute
    hardware = Hardware(torch.device("cpu"), torch.float32, shard)
    return Updater(RandomTokens(model), Recipe(batch_size=batch_size), hardware, batch_size)


def tokens_a_second(case):
    keep_freed_memory()
    made, seconds = updater(**case), []
    for step in range(10):
        began = time.perf_counter()
        made.step(step, 1e-3)
        seconds.append(time.perf_counter() - began)
    return case["batch_size"] * CONTEXT / statistics.median(seconds[2:])


def sent_bytes(case):
    def written():
        return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])

    made = updater(**case)
    made.step(0, 1e-3)
    before = written()
    made.step(1, 1e-3)
    return written() - before


def peak_bytes(case):
    """Above a process that has trained a tiny model, and so has loaded all its code."""
    updater("1-1x2e", 16, 2, case["shard"], case["recompute"]).step(0, 1e-3)

    def work():
        made = updater(**case)
        for step in range(2):
            made.step(step, 1e-3)

    return peak_and_seconds(work)[0] * 2**20


def member(rank, size, port, function, cases, results):
    if size > 1:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), **address)
    torch.set_num_threads(1)
    found = [function(case) for case in cases]
    if rank == 0:
        results.put(found)


def on(size, function, *cases):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(member, (size, port, function, cases, results), size)
    return results.get()


def planned(case, processes):
    return loopfold.plan(processes=processes, context=CONTEXT, **case)


def speed():
    cases = [{"layout": one, "width": 256, "batch_size": 32} for one in ("4", "1-2x4e/2-1")]
    alone = on(1, tokens_a_second, *cases)
    both = on(2, tokens_a_second, *cases, *(case | {"shard": True} for case in cases))
    for case, one, ddp, fsdp in zip(cases, alone, both[:2], both[2:], strict=True):
        print(f"{case['layout']}: {one:,.0f} tokens a second alone;", end=" ")
        print(f"two processes: {ddp / one:.2f}× with DDP, {fsdp / one:.2f}× with FSDP2")


def traffic():
    cases = [
        {"layout": f"1-2x{loops}e-1", "width": 128, "batch_size": 2, "shard": shard}
        for shard in (False, True)
        for loops in (2, 8)
    ]
    for case, sent in zip(cases, on(2, sent_bytes, *cases), strict=True):
        print(f"{case}: sent {sent:,} bytes; planned {planned(case, 2)['sent_bytes_per_step']:,}")


def memory():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that what is freed leaves the process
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
        print(f"{case}, {processes} processes: {peak / 1e6:,.0f} MB;", end=" ")
        print(f"planned {plan / 1e6:,.0f} MB, {plan / peak - 1:+.0%}", flush=True)


PARTS = {part.__name__: part for part in (speed, traffic, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    for name in parser.parse_args().only:
        PARTS[name]()


if __name__ == "__main__":
    main()
