"""Times encoders on the batches that a user's texts would make."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from loopfold.encoders.tasks.examples import pieces_of
from loopfold.encoders.tasks.running import Inputs, batches
from loopfold.encoders.tasks.task import Example

Forward = Callable[[Tensor, Tensor | None, Tensor | None], object]  # of ids, mask and types
K = TypeVar("K")

MAX_TURNS, MAX_BATCHES = 96, 24


class Stopwatch:
    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        pieces = pieces_of(examples)
        self.batches = [inputs for _, inputs in batches(pieces, device, training=False)]
        self.lengths, self.device = [len(piece.ids) for piece in pieces], device

    @torch.no_grad()
    def race(self, runs: Mapping[K, Forward], seconds: float) -> dict[K, float]:
        """Seconds per token. The runs take turns on each batch, so that drift affects all alike.

        Batches are sampled in proportion to their tokens, for `seconds` or at most MAX_TURNS turns.
        """
        deadline = time.monotonic() + seconds
        sizes = torch.tensor([batch[0].numel() for batch in self.batches])
        ends = sizes.cumsum(0) / sizes.sum()
        for run in runs.values():  # warm-up
            run(self.batches[0][0][:1, :16], None, None)
        times: dict[int, dict[K, list[float]]] = {}
        for turn in range(MAX_TURNS):
            place = (0.5 + turn % MAX_BATCHES * 0.618034) % 1  # golden-ratio steps spread evenly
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

    def _time(self, run: Forward, batch: Inputs) -> float:
        began = time.perf_counter()
        run(*batch)
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter() - began
