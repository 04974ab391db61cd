"""Times and measures work in the same way for every benchmark, on two threads."""

import multiprocessing
import os
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

from loopfold.config.schedule import draw_loops
from loopfold.kernels.dense import beats_blas
from loopfold.kernels.experts import path_name
from loopfold.language.objective import NextToken, TokenBatch
from loopfold.launch import keep_freed_memory
from loopfold.training import loop
from loopfold.training.objective import Objective

THREADS = 2


class RandomTokens(NextToken):
    """Trains a language model on random tokens, so that a step can be timed without a text."""

    def __init__(self, model):
        Objective.__init__(self, model, batch_size=0, seed=0)

    def batch(self, step, rows):
        config = self.model.config
        windows = torch.randint(config.vocab_size, (len(rows), config.context + 1), device="cpu")
        return TokenBatch(windows, draw_loops(config, step))


def set_up(quiet=False):
    """Sets the threads, the seed and the command's allocator setting, and names the kernels."""
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    keep_freed_memory()
    if quiet:
        return
    print(
        f"torch {torch.__version__}, {THREADS} threads, float32; experts: "
        f"{path_name(torch.device('cpu'))}; dense layers: {'native' if beats_blas() else 'BLAS'}"
    )


def race(contestants, rounds, warm_up=2, self_timed=None):
    """Returns each function's median seconds. They take turns, so that drift hits all alike.

    The functions in `self_timed` return their own seconds.
    """
    self_timed = self_timed or {}
    seconds = {name: [] for name in contestants | self_timed}
    for _ in range(warm_up + rounds):
        for name, function in contestants.items():
            began = time.perf_counter()
            function()
            seconds[name].append(time.perf_counter() - began)
        for name, function in self_timed.items():
            seconds[name].append(function())
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def training_step(model, windows):
    """Returns a function that takes one AdamW step, alike for our models and transformers'."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2.5e-4, fused=True)
    model.train()

    def step():
        output = model(windows[:, :-1])
        loss = F.cross_entropy(output.logits.flatten(0, 1), windows[:, 1:].flatten())
        (loss + getattr(output, "aux_loss", 0)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_and_seconds(work):
    """Returns the megabytes that `work` adds at its peak, and its seconds. It needs Linux."""

    def megabytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, began = megabytes("VmRSS"), time.perf_counter()
    work()
    return megabytes("VmHWM") - before, time.perf_counter() - began


def count_core_time():
    """Makes a budget of minutes count only the time that this process has on a core."""
    mock.patch.object(loop, "time", monotonic=time.process_time).start()
    keep_freed_memory()


def side_by_side(function, jobs):
    """Returns `function(*job)` for each job. Two run at a time, with one thread each."""
    one_thread = mock.patch.dict(os.environ, OMP_NUM_THREADS="1")  # for every library
    with one_thread, multiprocessing.get_context("spawn").Pool(THREADS, count_core_time) as pool:
        return pool.starmap(function, jobs, chunksize=1)


def in_new_process(function, *arguments):
    """Calls `function` in a new process, where it cannot reuse memory that another freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
