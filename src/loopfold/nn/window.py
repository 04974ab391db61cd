"""Softmax attention over the nearest states alone."""

from torch import Tensor

from loopfold.config.attention import Window
from loopfold.kernels.attention import ranged_attention
from loopfold.kernels.key_ranges import KeyRanges
from loopfold.nn.attention import DenseAttention, causal_ranges
from loopfold.nn.frame import EncoderFrame, Scope, ceil_div


class WindowAttention(DenseAttention):
    config: Window

    def mix(self, q: Tensor, k: Tensor, v: Tensor, scope: Scope) -> Tensor:
        ranges = (_behind if scope.is_causal else _around)(scope, self.config.span)
        return ranged_attention(q, k, v, ranges, self.config.dropout if self.training else 0)


def _behind(scope: Scope, span: int) -> KeyRanges:
    first, end, *_ = causal_ranges(scope)
    band = None if scope.keys.cached else (span - 1, 0)
    return KeyRanges(first.maximum(end - span), end, None, band)


def _around(scope: Scope, span: int) -> KeyRanges:
    queries, keys = scope.queries, scope.keys
    lead = keys.stride - 1 if isinstance(keys, EncoderFrame) and keys.apart else 0

    def keys_before(position: Tensor) -> Tensor:
        return ceil_div(position + lead, keys.stride).where(position > 0, 0)

    own, reach = queries.positions, span * keys.stride
    band = (span, span) if queries is keys else None
    return KeyRanges(keys_before(own - reach + 1), keys_before(own + reach), scope.seen, band)
