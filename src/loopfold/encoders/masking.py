"""Masks windows of text for pretraining an encoder, by tokens or by spans of words."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopfold.data.text.tokenizer import EncoderTokens

TARGET_SHARE = 0.15
MASKED_SHARE, RANDOM_SHARE = 0.8, 0.1  # of the targets; the rest are left as they are
PAIR_SHARE = 0.5  # of the sequences, which are cut into two segments
SPAN_WORDS = np.arange(1, 6)
SPAN_CHANCES = 1 / (SPAN_WORDS + 1) / (1 / (SPAN_WORDS + 1)).sum()


class Masked(NamedTuple):
    """All are [batch, sequence]."""

    original: Tensor
    shown: Tensor
    types: Tensor
    targets: Tensor  # boolean

    def target_places(self) -> Tensor:
        """[batch, slots]: the targets' positions, padded with others to a fixed shape."""
        slots = _budget(self.targets.shape[1])
        return (~self.targets).byte().argsort(dim=1, stable=True)[:, :slots]


def _budget(tokens: int) -> int:
    return min(max(1, round(TARGET_SHARE * tokens)), tokens)


class Masker:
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
        budget = _budget(ordinary.sum())
        targets = self._spans(original, budget, rng) if self.spans else np.zeros_like(ordinary)
        if not targets.any():  # also when no word fits the budget, as in text without spaces
            targets[rng.choice(ordinary.nonzero()[0], budget, replace=False)] = True
        chance, random = rng.random(len(original)), rng.choice(self.ordinary_ids, len(original))
        hidden = np.where(chance < MASKED_SHARE, tokens.mask, random)
        shown = np.where(targets & (chance < MASKED_SHARE + RANDOM_SHARE), hidden, original)
        return original, shown, types, targets

    def _spans(self, row: np.ndarray, budget: int, rng: np.random.Generator) -> np.ndarray:
        """Runs of whole words that do not touch, until no more fit the budget."""
        ordinary = self.ordinary[row]
        begins = self.starts_word[row] | ~ordinary | ~np.roll(ordinary, 1)
        edges, targets = begins.nonzero()[0], np.zeros_like(ordinary)
        firsts = rng.permutation(len(edges) - 1)
        lengths = rng.choice(SPAN_WORDS, len(firsts), p=SPAN_CHANCES)
        for first, words in zip(firsts, lengths, strict=True):
            start, stop = edges[first], edges[min(first + words, len(edges) - 1)]
            fits = stop - start <= budget and ordinary[start:stop].all()
            if fits and not targets[start - 1 : stop + 1].any():
                targets[start:stop] = True
                budget -= stop - start
                if not budget:
                    break
        return targets
