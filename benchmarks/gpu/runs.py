"""Times the start of a real two-minute run, with nothing tokenised or compiled beforehand."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch

import loopfold
from benchmarks.gpu.timing import Row, at_least, at_most, print_profile
from loopfold.training.fast_path import CHECKED_STEPS
from loopfold.training.step import Updater, read_results

WATCHED_SECONDS = 24  # two tenths of the budget, each with its validation and checkpoint


class _Enough(Exception):
    pass


def default_run(wait_for_turn, data):
    return _watched("The default run", wait_for_turn, data=data)


def mixed_run(wait_for_turn, data):
    return _watched("A run of `1-2x4e/2-1`", wait_for_turn, data=data, layout="1-2x4e/2-1")


def _watched(title, wait_for_turn, **options):
    take, spans, steps, rows, began = Updater.step, [], [], [], []

    def step(updater, number, rate):
        if number == CHECKED_STEPS:
            waiting = time.monotonic()
            wait_for_turn()
            began.append(time.monotonic())
            updater.fast_path.seconds += began[0] - waiting  # so that the budget does not count it
        if began and (took := time.monotonic() - began[0]) > WATCHED_SECONDS + 0.1:
            rows.extend(_figures(title, updater, took, spans, steps))
            print_profile(title, lambda: take(updater, number, rate))
            raise _Enough
        with mock.patch.object(updater.fast_path, "run", _timed(updater.fast_path.run, spans)):
            steps.append(take(updater, number, rate))
        if number == 0:
            read_results(steps)
            seconds = time.time() - wait_for_turn.started
            rows.append(at_most(f"{title}: first step", seconds, 60, "{:.0f} s"))
        return steps[-1]

    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
        os.environ.update(caches)
        with mock.patch.object(Updater, "step", step), suppress(_Enough):
            loopfold.train_lm(minutes=2, device="cuda", out=Path(folder) / "run", **options)
    return rows


def _timed(run, spans):
    def timed(*arguments):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        result = run(*arguments)
        end.record()
        spans.append((start, end))
        return result

    return timed


def _figures(title, updater, seconds, spans, steps):
    """The device counts as busy only within a step, and not while it validates."""
    results, config = read_results(steps[CHECKED_STEPS:]), updater.objective.model.config
    busy = sum(start.elapsed_time(end) for start, end in spans[CHECKED_STEPS:]) / 1000
    speed = sum(result.count for result in results) / seconds
    shape = f"width {config.width}, {updater.recipe.batch_size} rows of {config.context}"
    return [
        at_least(f"{title}: device busy", busy / seconds, 0.9, "{:.0%}"),
        Row(f"{title}: speed", f"{speed:,.0f} tokens a second; {shape}; {updater.fast_path.name}"),
    ]
