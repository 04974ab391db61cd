"""Positions that count within each number, so that digits of one place can match."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.model import DigitPositions
from loopfold.nn.cache import Cache

HELD = -1  # the cache keeps each row's count beside the states that the folds hold


class DigitEmbedding(nn.Embedding):
    """In training each row's places are shifted or shuffled, so that all of the table is learnt.

    A digit past the end of the table takes its last place.
    """

    def __init__(self, config: DigitPositions, width: int) -> None:
        super().__init__(config.places, width)
        self.config = config

    def of(self, ids: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor:
        """[batch, sequence, width], and zero for a token that is no digit."""
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
        digit = real & torch.stack([ids == token for token in self.config.tokens]).any(0)
        if self.config.from_end:
            counts = _counts(digit.flip(1), real.flip(1), None).flip(1)
        else:
            counts = _counts(digit, real, cache)
        if self.training and self.config.most_offset:
            counts = counts + torch.randint_like(counts[:, :1], self.config.most_offset + 1)
        places = (counts - 1).clamp(0, self.num_embeddings - 1)
        if self.training and self.config.shuffled:
            order = torch.rand(len(ids), self.num_embeddings, device=ids.device).argsort(1)
            places = order.gather(1, places)
        return F.embedding(places, self.weight).where(digit[..., None], 0)


def _counts(digit: Tensor, real: Tensor, cache: Cache | None) -> Tensor:
    """The digits since the last real token that is none."""
    digits = digit.cumsum(1)
    if cache is not None and HELD in cache.held:
        digits = digits + cache.held[HELD][:, 0]
    counts = digits - digits.where(real & ~digit, 0).cummax(1).values
    if cache is not None:
        cache.held[HELD] = counts[:, -1:, None]
    return counts
