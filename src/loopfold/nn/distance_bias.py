"""Softmax attention whose scores have a term for the distance between two states."""

import torch
from torch import Tensor

from loopfold.config.attention import DistanceBias
from loopfold.kernels.attention import attention
from loopfold.nn.attention import DenseAttention, distances
from loopfold.nn.frame import Scope
from loopfold.nn.layers import InitScales


class DistanceBiasAttention(DenseAttention):
    """MPNet's blocks share one table. Here each has a copy, which is frozen to keep them equal."""

    config: DistanceBias
    table: Tensor  # [heads, 2 × reach + 1], from a key far behind the query to one far ahead

    def __init__(self, width: int, config: DistanceBias, scales: InitScales) -> None:
        super().__init__(width, config, scales)
        self.register_buffer("table", torch.zeros(self.heads, 2 * config.reach + 1))

    def mix(self, q: Tensor, k: Tensor, v: Tensor, scope: Scope) -> Tensor:
        reach = self.config.reach
        bias = self.table[:, reach - distances(scope)[0, 0].clamp(-reach, reach)].to(q.dtype)
        bias = bias.where(scope.seen[:, None, None], -torch.inf)
        return attention(q, k, v, bias, self.config.dropout if self.training else 0)
