"""Stick-breaking attention: a query attends to the nearest key that matches it."""

import torch
from torch import Tensor, nn

from loopfold.config.attention import StickBreaking
from loopfold.kernels.attention import Spacing, stick_breaking
from loopfold.kernels.key_ranges import KeyRanges
from loopfold.nn.attention.softmax import DenseAttention, causal_ranges
from loopfold.nn.experts import Routes
from loopfold.nn.layers import InitScales, Linear
from loopfold.nn.sequence import BlockContext, EncoderSequenceInfo

# A matching head's initial score for an equal state, and for an unrelated one.
EQUAL, UNRELATED = 4.0, -6.0


class StickBreakingAttention(DenseAttention):
    """Weighs a key by its chance of matching, times the chance that no nearer key has matched.

    Nothing is renormalised, and a state does not see itself.
    """

    def __init__(self, width: int, config: StickBreaking, scales: InitScales) -> None:
        super().__init__(width, config, scales)
        self.sides = Linear(width, 2 * self.heads, True, scales.inner) if config.two_sided else None
        if config.matching_heads:
            self._start_matching(config.matching_heads)

    @torch.no_grad()
    def _start_matching(self, heads: int) -> None:
        """Initialises some heads to match equal states.

        Otherwise the near keys take all the weight, and a far match gets no gradient.
        """
        assert self.sides is not None
        rows, gain = heads * self.size, ((EQUAL - UNRELATED) / self.size**0.5) ** 0.5
        self.key.weight[:rows] = nn.init.orthogonal_(self.query.weight[:rows], gain)
        self.sides.bias.view(2, -1)[:, :heads] = UNRELATED

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        q, k, v = self.heads_of(queries, keys, scope.through("value", self.value, values), scope)
        dropout = self.config.dropout if self.training else 0
        if self.sides is None:
            mixed = stick_breaking(q, k, v, causal_ranges(scope), dropout=dropout)
        else:
            sides = self.sides(queries).unflatten(-1, (2, -1)).permute(0, 3, 1, 2)
            ranges = KeyRanges.of_all(q.shape[2], scope.seen)
            mixed = stick_breaking(q, k, v, ranges, sides, _positions(scope), dropout)
        return scope.through("output", self.output, mixed.transpose(1, 2).flatten(2)), {}


def _positions(scope: BlockContext) -> Spacing:
    keys = scope.keys
    is_cls_nearer = isinstance(keys, EncoderSequenceInfo) and keys.separate_cls and keys.stride > 1
    are_even = scope.queries is keys and not is_cls_nearer
    return Spacing(scope.queries.positions, keys.positions[0], are_even)
