"""Times encoders on the batches that a user's texts would make."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from loopfold.data.batching import Inputs, Limits, batch_inputs, by_length
from loopfold.encoders.tasks.running import outputs
from loopfold.encoders.tasks.task import Example
from loopfold.models.encoder import Encoder

Run = Callable[[Tensor, Tensor | None, Tensor | None], object]  # of ids, mask and types
K = TypeVar("K")

MAX_TURNS, MAX_BATCHES = 96, 24


def run_of(model: Encoder) -> Run:
    return partial(outputs, model)


class Stopwatch:
    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        rows = [(piece.ids, piece.types) for example in examples for piece in example.pieces]
        batches = by_length([len(ids) for ids, _ in rows], Limits.of(device, training=False))
        self.batches = [batch_inputs([rows[i] for i in batch], device) for batch in batches]
        self.lengths, self.device = [len(ids) for ids, _ in rows], device

    @torch.no_grad()
    def race(self, runs: Mapping[K, Run], seconds: float) -> dict[K, float]:
        """Seconds a token. The runs take turns on each batch, so that drift hits all alike.

        Batches are drawn evenly over the tokens, until the time is up or each has had a few turns.
        """
        deadline = time.monotonic() + seconds
        sizes = torch.tensor([batch[0].numel() for batch in self.batches])
        ends = sizes.cumsum(0) / sizes.sum()
        for run in runs.values():  # a first call sets things up
            run(self.batches[0][0][:1, :16], None, None)
        times: dict[int, dict[K, list[float]]] = {}
        for turn in range(MAX_TURNS):
            place = (0.5 + turn % MAX_BATCHES * 0.618034) % 1  # the golden ratio spreads any few
            number = int(torch.searchsorted(ends, place))
            for name, run in runs.items():
                own = times.setdefault(number, {}).setdefault(name, [])
                own.append(self._time(run, self.batches[number]) / int(sizes[number]))
            if turn and time.monotonic() > deadline:
                break
        turns = sum(len(own[name]) for own in times.values())
        return {
            name: sum(statistics.median(own[name]) * len(own[name]) for own in times.values())
            / turns
            for name in runs
        }

    def _time(self, run: Run, batch: Inputs) -> float:
        began = time.perf_counter()
        run(*batch)
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter() - began
