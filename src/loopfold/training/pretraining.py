"""An encoder's objectives on plain text: masked tokens, and ELECTRA's replaced tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.config.funnels import generator_of
from loopfold.config.schedule import Loops, draw_loops
from loopfold.data.masking import Masked, Masker
from loopfold.data.store import MAX_HELD_OUT, Store
from loopfold.data.windows import Windows, mix
from loopfold.inference.causal import evaluating
from loopfold.models.encoder import Encoder
from loopfold.training.objective import Loss, Objective

DISCRIMINATOR_WEIGHT = 50


class _Batch(NamedTuple):
    rows: Masked
    loops: Loops
    seeds: Sequence[int]  # one for each row


class _Guesses(NamedTuple):
    loss: Tensor  # each row's mean over its targets, times its length, and summed
    logits: Tensor  # [targets, vocabulary]
    aux_loss: Tensor


class MaskedTokens(Objective):
    model: Encoder
    metric = "loss"
    reported: tuple[str, ...] = ("loss", "masked_accuracy")

    def __init__(
        self,
        model: Encoder,
        store: Store,
        masker: Masker,
        batch_size: int,
        seed: int,
        hides_masks: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.masker, self.batch_size, self.seed = model, masker, batch_size, seed
        self.hides_masks = hides_masks  # from attention, as keys
        size = model.config.context - 3  # a window has one more, and a row two special tokens
        self.train_windows = Windows(store.train, size)
        self.valid_windows = Windows(store.valid, size)
        self.distinct_rows = len(self.train_windows)

    def batch(self, step: int, rows: range) -> _Batch:
        numbers = range(step * self.batch_size + rows.start, step * self.batch_size + rows.stop)
        windows = self.train_windows.shuffled(self.seed, numbers)
        seeds = [mix(self.seed, number, 1) for number in numbers]
        loops = draw_loops(self.model.config, mix(self.seed, step))
        return _Batch(self.masker(windows, seeds).to(self._device), loops, seeds)

    def forward(self, batch: _Batch) -> Loss:
        return self._judge(batch)[0]

    def validate(self, rows: int) -> dict[str, float]:
        sums: dict[str, Tensor] = {}
        with evaluating(self):
            for batch in self._held_out(rows):
                loss, shares = self._judge(batch)
                for name, (part, whole) in ({"loss": (loss.total, loss.count)} | shares).items():
                    sums[name] = sums.get(name, 0) + torch.tensor([float(part), whole])
        return {name: float(part / whole.clamp_min(1)) for name, (part, whole) in sums.items()}

    @property
    def _device(self) -> torch.device:
        return self.model.input.embedding.weight.device

    def _held_out(self, rows: int) -> Iterator[_Batch]:
        windows = self.valid_windows
        for number, some in enumerate(windows.in_order(rows, MAX_HELD_OUT // windows.context + 1)):
            seeds = range(number * rows, number * rows + len(some))
            yield _Batch(self.masker(some, seeds).to(self._device), None, seeds)

    def _judge(self, batch: _Batch) -> tuple[Loss, dict[str, tuple[Tensor, int]]]:
        """The loss, and for each other metric a count and what it is a share of."""
        guesses, count = self._guess(self.model, batch), batch.rows.original.numel()
        return Loss(guesses.loss, count, guesses.aux_loss * count), self._hits(guesses, batch.rows)

    def _guess(self, model: Encoder, batch: _Batch) -> _Guesses:
        rows = batch.rows
        readable = rows.shown != self.masker.tokens.mask if self.hides_masks else None
        out = model.encode(rows.shown, None, rows.types, batch.loops, readable=readable)
        logits = model.read(out.hidden[rows.targets]).float()
        losses = F.cross_entropy(logits, rows.original[rows.targets], reduction="none")
        weights = rows.targets.shape[1] / rows.targets.sum(1, keepdim=True).expand_as(rows.targets)
        return _Guesses((losses * weights[rows.targets]).sum(), logits, out.aux_loss)

    def _hits(self, guesses: _Guesses, rows: Masked) -> dict[str, tuple[Tensor, int]]:
        if self.training:
            return {}
        hits = guesses.logits.argmax(1) == rows.original[rows.targets]
        return {"masked_accuracy": (hits.sum(), len(hits))}


class ReplacedTokens(MaskedTokens):
    """A small generator fills in the masks, and the model tells which tokens it changed."""

    reported = (*MaskedTokens.reported, "detection_loss")

    def __init__(
        self, model: Encoder, store: Store, masker: Masker, batch_size: int, seed: int
    ) -> None:
        super().__init__(model, store, masker, batch_size, seed)
        self.generator = Encoder(generator_of(model.config))
        self.generator.trunk.recompute = model.trunk.recompute
        for name in ("embedding", "positions", "types"):
            setattr(self.generator.input, name, getattr(model.input, name))

    def _judge(self, batch: _Batch) -> tuple[Loss, dict[str, tuple[Tensor, int]]]:
        rows, guesses = batch.rows, self._guess(self.generator, batch)
        length = rows.shown.shape[1]
        draws = [np.random.default_rng([seed, 1]).random(length) for seed in batch.seeds]
        uniform = torch.from_numpy(np.stack(draws)).to(guesses.logits)[rows.targets]
        samples = _sample(guesses.logits.detach(), uniform)
        filled = rows.original.masked_scatter(rows.targets, samples)
        out = self.model(filled, None, rows.types, batch.loops)
        replaced, count = (filled != rows.original).float(), filled.numel()
        detection = F.binary_cross_entropy_with_logits(
            out.logits.float(), replaced, reduction="sum"
        )
        total = guesses.loss + DISCRIMINATOR_WEIGHT * detection
        loss = Loss(total, count, (guesses.aux_loss + DISCRIMINATOR_WEIGHT * out.aux_loss) * count)
        return loss, self._hits(guesses, rows) | {"detection_loss": (detection, count)}


def _sample(logits: Tensor, uniform: Tensor) -> Tensor:
    """From numbers that each row's own seed gave, so that the cut of a batch does not matter."""
    below = logits.softmax(1).cumsum(1)
    drawn = uniform[:, None] * below[:, -1:]
    return torch.searchsorted(below, drawn)[:, 0].clamp_max(logits.shape[1] - 1)
