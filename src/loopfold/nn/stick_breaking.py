"""Stick-breaking attention: a query attends to the nearest key that matches it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.attention import StickBreaking
from loopfold.nn.attention import DenseAttention, causal_mask, distances
from loopfold.nn.frame import Scope
from loopfold.nn.layers import InitScales, Linear
from loopfold.nn.routing import Routes

# A matching head's first score for an equal state, and for an unrelated one.
EQUAL, UNRELATED = 4.0, -6.0


class StickBreakingAttention(DenseAttention):
    """A key's weight is its chance of matching, times the chance that no nearer key has matched.

    Nothing is renormalised, and a state does not see itself.
    """

    def __init__(self, width: int, config: StickBreaking, scales: InitScales) -> None:
        super().__init__(width, config, scales)
        self.sides = Linear(width, 2 * self.heads, True, scales.inner) if config.two_sided else None
        if config.matching_heads:
            self._start_matching(config.matching_heads)

    @torch.no_grad()
    def _start_matching(self, heads: int) -> None:
        """Otherwise the near keys take all the weight, and a far match gets no gradient."""
        assert self.sides is not None
        rows, gain = heads * self.size, ((EQUAL - UNRELATED) / self.size**0.5) ** 0.5
        self.key.weight[:rows] = nn.init.orthogonal_(self.query.weight[:rows], gain)
        self.sides.bias.view(2, -1)[:, :heads] = UNRELATED

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: Scope
    ) -> tuple[Tensor, dict[str, Routes]]:
        q, k, v = self.heads_of(queries, keys, self.value(values), scope)
        scores, back = (q * self.size**-0.5) @ k.mT, distances(scope)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if self.sides is None:
            seen = (back > 0) & causal_mask(scope)
            weights = _broken(scores.flip(-1), seen.flip(-1)).flip(-1)
        else:
            left, right = self.sides(queries).mT[..., None].chunk(2, 1)
            seen = (back != 0) & scope.seen[:, None, None]
            order = (2 * back.abs() + (back > 0)).argsort(-1)  # of two as near, the right first
            scores = _reordered(scores + left.where(back > 0, right), order)
            weights = _reordered(_broken(scores, _reordered(seen, order)), order.argsort(-1))
        weights = F.dropout(weights, self.config.dropout, self.training)
        return self.output((weights.to(v.dtype) @ v).transpose(1, 2).flatten(2)), {}


def _reordered(values: Tensor, order: Tensor) -> Tensor:
    """Faster than `take_along_dim`, which wraps every index."""
    return values.gather(-1, order.expand_as(values))


def _broken(scores: Tensor, seen: Tensor) -> Tensor:
    """The weights of keys that come nearest first. log σ(z) is z − softplus(z)."""
    scores = scores.masked_fill(~seen, -torch.inf)
    return (scores - F.softplus(scores).cumsum(-1)).exp()
