"""Softmax attention over the nearest states alone."""

from torch import Tensor

from loopfold.config.attention import Window
from loopfold.kernels.attention import attention
from loopfold.nn.attention import DenseAttention, causal_mask, distances
from loopfold.nn.frame import Scope


class WindowAttention(DenseAttention):
    config: Window

    def mix(self, q: Tensor, k: Tensor, v: Tensor, scope: Scope) -> Tensor:
        back = distances(scope)
        near = back.abs() < self.config.span * scope.keys.stride
        if isinstance(scope.visible, str) and scope.visible == "causal":
            seen = near & causal_mask(scope)
        else:
            seen = near & scope.seen[:, None, None]
            seen = seen | (near & ~seen.any(-1, keepdim=True))  # so that padding stays finite
        return attention(q, k, v, seen, self.config.dropout if self.training else 0)
