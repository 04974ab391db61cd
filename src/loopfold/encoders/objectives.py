"""The objectives of pretraining an encoder: masked tokens, and ELECTRA's replaced tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from loopfold.config.attention import Heads
from loopfold.config.encoder import Head
from loopfold.config.model import ModelConfig
from loopfold.config.parts import FeedForwardPart
from loopfold.config.schedule import Loops
from loopfold.config.stage import StageConfig
from loopfold.data.text.hold_out import MAX_HELD_OUT
from loopfold.data.text.store import Mixture, Split
from loopfold.data.text.tokenizer import EncoderTokens
from loopfold.data.text.windows import MixedWindows, Windows, mix
from loopfold.models.encoder import Encoder
from loopfold.nn.module_tools import evaluating
from loopfold.nn.sequence import take
from loopfold.training.objective import Loss, Objective

TARGET_SHARE = 0.15
MASKED_SHARE, RANDOM_SHARE = 0.8, 0.1  # of the targets; the rest are left as they are
PAIR_SHARE = 0.5  # of the sequences, which are cut into two segments
SPAN_WORDS = np.arange(1, 6)
SPAN_PROBABILITIES = 1 / (SPAN_WORDS + 1) / (1 / (SPAN_WORDS + 1)).sum()
DISCRIMINATOR_WEIGHT = 50

_Shares = dict[str, tuple[Tensor, Tensor | int]]  # each metric's numerator and denominator


class Masked(NamedTuple):
    """Holds masked rows of tokens. Every field is [batch, sequence]."""

    original: Tensor
    shown: Tensor  # what the model reads
    types: Tensor
    targets: Tensor  # true at the tokens to predict

    def target_places(self) -> Tensor:
        """Returns the targets' positions [batch, slots], padded with others to a fixed shape."""
        slots = _target_count(self.targets.shape[1])
        return (~self.targets).byte().argsort(dim=1, stable=True)[:, :slots]


def _target_count(tokens: int) -> int:
    return min(max(1, round(TARGET_SHARE * tokens)), tokens)


class Masker:
    """Masks windows of text, by single tokens or by spans of whole words."""

    def __init__(self, tokens: EncoderTokens, spans: bool) -> None:
        self.tokens, self.spans = tokens, spans
        self.starts_word = np.array(tokens.starts_word)
        self.ordinary = np.ones(tokens.size, bool)
        self.ordinary[tokens.special] = False
        self.ordinary_ids = self.ordinary.nonzero()[0]

    def __call__(self, windows: Tensor, seeds: Iterable[int]) -> Masked:
        """Adds [CLS] and [SEP] to each window, and masks it by its own seed alone."""
        rows = [
            self._row(window, np.random.default_rng(seed))
            for window, seed in zip(windows.numpy(), seeds, strict=True)
        ]
        return Masked._make(torch.from_numpy(np.stack(part)) for part in zip(*rows, strict=True))

    def _row(self, window: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        tokens = self.tokens
        original = np.concatenate([[tokens.first], window, [tokens.separator]])
        types = np.zeros_like(original)
        types[0] = tokens.first_type
        cuts = 2 + self.starts_word[original[2:-2]].nonzero()[0]
        if len(cuts) and rng.random() < PAIR_SHARE:
            cut = rng.choice(cuts)
            original[cut:-1] = [tokens.separator, *original[cut:-2]]
            types[cut + 1 :] = 1

        ordinary = self.ordinary[original]
        budget = _target_count(ordinary.sum())
        targets = self._spans(original, budget, rng) if self.spans else np.zeros_like(ordinary)
        if not targets.any():  # also when no word fits the budget, as in text without spaces
            targets[rng.choice(ordinary.nonzero()[0], budget, replace=False)] = True
        chance, random = rng.random(len(original)), rng.choice(self.ordinary_ids, len(original))
        hidden = np.where(chance < MASKED_SHARE, tokens.mask, random)
        shown = np.where(targets & (chance < MASKED_SHARE + RANDOM_SHARE), hidden, original)
        return original, shown, types, targets

    def _spans(self, row: np.ndarray, budget: int, rng: np.random.Generator) -> np.ndarray:
        """Chooses runs of whole words that do not touch, until no more fit the budget."""
        ordinary = self.ordinary[row]
        begins = self.starts_word[row] | ~ordinary | ~np.roll(ordinary, 1)
        edges, targets = begins.nonzero()[0], np.zeros_like(ordinary)
        firsts = rng.permutation(len(edges) - 1)
        lengths = rng.choice(SPAN_WORDS, len(firsts), p=SPAN_PROBABILITIES)
        for first, words in zip(firsts, lengths, strict=True):
            start, stop = edges[first], edges[min(first + words, len(edges) - 1)]
            fits = stop - start <= budget and ordinary[start:stop].all()
            if fits and not targets[start - 1 : stop + 1].any():
                targets[start:stop] = True
                budget -= stop - start
                if not budget:
                    break
        return targets


class MaskedBatch(NamedTuple):
    rows: Masked
    places: Tensor  # [batch, slots]: where the targets are
    loops: Loops
    uniform: Tensor | None  # [batch, slots], for a generator's samples


class _Guesses(NamedTuple):
    loss: Tensor  # each row's mean over its targets, times its length, and summed
    logits: Tensor  # [batch, slots, vocabulary]
    aux_loss: Tensor


class MaskedTokens(Objective):
    """Trains an encoder to predict masked tokens, as BERT does."""

    model: Encoder

    def __init__(
        self,
        model: Encoder,
        mixture: Mixture,
        masker: Masker,
        batch_size: int,
        seed: int,
        hides_masks: bool = False,
    ) -> None:
        super().__init__(model, batch_size, seed)
        self.masker, self.hides_masks = masker, hides_masks  # hidden from attention, as keys
        self.size = model.config.context - 3  # a window has size + 1 tokens, plus CLS and SEP
        self.mixture, self.train_windows = mixture, MixedWindows(mixture, self.size, Windows)
        self.distinct_examples = len(self.train_windows)

    def batch(self, step: int, indices: range) -> MaskedBatch:
        numbers = self.example_numbers(step, indices)
        windows = self.train_windows.shuffled(self.seed, numbers)
        seeds = [mix(self.seed, number, 1) for number in numbers]
        return self._masked(windows, seeds, self.loops_at(step))

    def forward(self, batch: MaskedBatch) -> Loss:
        return self._loss_and_metrics(batch)[0]

    def validate(self, micro_batch: int) -> dict[str, float]:
        return self.mixture.held_out_scores(partial(self._scores, micro_batch), self.metric)

    def _scores(self, micro_batch: int, split: Split) -> dict[str, float]:
        sums: dict[str, Tensor] = {}
        with evaluating(self):
            for batch in self._held_out(Windows(split, self.size), micro_batch):
                loss, shares = self._loss_and_metrics(batch)
                for name, (part, whole) in ({"loss": (loss.total, loss.count)} | shares).items():
                    sums[name] = sums.get(name, 0) + torch.tensor([float(part), float(whole)])
        return {name: float(part / whole.clamp_min(1)) for name, (part, whole) in sums.items()}

    def _masked(self, windows: Tensor, seeds: Sequence[int], loops: Loops) -> MaskedBatch:
        rows = self.masker(windows, seeds)
        return MaskedBatch(rows, rows.target_places(), loops, None)

    def _held_out(self, windows: Windows, rows: int) -> Iterator[MaskedBatch]:
        device = self.model.device
        for number, some in enumerate(windows.in_order(rows, MAX_HELD_OUT // windows.context + 1)):
            seeds = range(number * rows, number * rows + len(some))
            yield tree_map_only(Tensor, lambda t: t.to(device), self._masked(some, seeds, None))

    def _loss_and_metrics(self, batch: MaskedBatch) -> tuple[Loss, _Shares]:
        guesses, count = self._guess(self.model, batch), batch.rows.original.numel()
        return Loss(guesses.loss, count, guesses.aux_loss * count), self._accuracy(guesses, batch)

    def _guess(self, model: Encoder, batch: MaskedBatch) -> _Guesses:
        rows = batch.rows
        readable = rows.shown != self.masker.tokens.mask if self.hides_masks else None
        out = model.encode(rows.shown, None, rows.types, batch.loops, readable=readable)
        logits = model.logits(take(out.hidden, batch.places)).float()
        wanted, is_target = (part.gather(1, batch.places) for part in (rows.original, rows.targets))
        losses = F.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="none")
        weights = is_target * rows.targets.shape[1] / is_target.sum(1, keepdim=True).clamp_min(1)
        return _Guesses((losses * weights.flatten()).sum(), logits, out.aux_loss)

    def _accuracy(self, guesses: _Guesses, batch: MaskedBatch) -> _Shares:
        if self.training:
            return {}
        rows = batch.rows
        hits = guesses.logits.argmax(2) == rows.original.gather(1, batch.places)
        hits &= rows.targets.gather(1, batch.places)
        return {"masked_accuracy": (hits.sum(), rows.targets.sum())}


class ReplacedTokens(MaskedTokens):
    """A small generator fills in the masks, and the model tells which tokens it changed."""

    def __init__(self, model: Encoder, *arguments: Any, **keywords: Any) -> None:
        super().__init__(model, *arguments, **keywords)
        self.generator = Encoder(generator_of(model.config))
        for name in ("embedding", "positions", "types"):
            setattr(self.generator.input, name, getattr(model.input, name))

    def _masked(self, windows: Tensor, seeds: Sequence[int], loops: Loops) -> MaskedBatch:
        batch = super()._masked(windows, seeds, loops)
        length = batch.rows.shown.shape[1]
        draws = np.stack([np.random.default_rng([seed, 1]).random(length) for seed in seeds])
        return batch._replace(uniform=torch.from_numpy(draws).float().gather(1, batch.places))

    def _loss_and_metrics(self, batch: MaskedBatch) -> tuple[Loss, _Shares]:
        assert batch.uniform is not None
        rows, guesses = batch.rows, self._guess(self.generator, batch)
        samples = _sample(guesses.logits.detach(), batch.uniform)
        filled = rows.original.scatter(1, batch.places, samples).where(rows.targets, rows.original)
        out = self.model(filled, None, rows.types, batch.loops)
        replaced, count = (filled != rows.original).float(), filled.numel()
        detection = F.binary_cross_entropy_with_logits(
            out.logits.float(), replaced, reduction="sum"
        )
        total = guesses.loss + DISCRIMINATOR_WEIGHT * detection
        loss = Loss(total, count, (guesses.aux_loss + DISCRIMINATOR_WEIGHT * out.aux_loss) * count)
        return loss, self._accuracy(guesses, batch) | {"detection_loss": (detection, count)}


def _sample(logits: Tensor, uniform: Tensor) -> Tensor:
    """Samples by inverse transform of given numbers, so the micro-batch size changes nothing."""
    below = logits.softmax(2).cumsum(2)
    drawn = uniform[..., None] * below[..., -1:]
    return torch.searchsorted(below, drawn)[..., 0].clamp_max(logits.shape[2] - 1)


def generator_of(config: ModelConfig) -> ModelConfig:
    """Returns ELECTRA's generator: the same layout at a quarter of the width."""
    assert config.encoder

    def quarter(stage: StageConfig) -> StageConfig:
        attention, feed_forward = cast(tuple[Heads, FeedForwardPart], stage.parts)
        heads, size = attention.shape
        fewer = max(1, heads // 4)
        sizes: dict[str, Any] = {"head_size": max(2, heads * size // (4 * fewer))}
        sizes |= {field: fewer for field, option in attention.flags.items() if option == "heads"}
        feed_forward = replace(feed_forward, hidden=max(1, (feed_forward.hidden or 0) // 4))
        return replace(stage, attention=replace(attention, **sizes), feed_forward=feed_forward)

    head = Head(task="masked", activation="gelu_tanh")
    return replace(
        config,
        width=max(2, config.width // 4),
        stages=tuple(map(quarter, config.stages)),
        encoder=replace(config.encoder, head=head, embed_width=config.embed_width),
    )
