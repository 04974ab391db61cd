"""The Neural Data Router's block, in which a state may wait unchanged until its turn comes."""

import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.stage import StageConfig
from loopfold.nn.block import Block
from loopfold.nn.frame import Scope
from loopfold.nn.layers import InitScales, Linear
from loopfold.nn.routing import Routes

CLOSED = -3.0  # the gate's first bias, so that a new block mostly copies


class CopyGateBlock(Block):
    """With a = norm(x + attention(x)), it gives (1 − g) x + g norm(feed_forward(a)).

    The gate g has a value for each channel, from a second MLP of a.
    """

    def __init__(self, width: int, config: StageConfig, scales: InitScales) -> None:
        assert config.copy_gate and config.copy_gate.hidden
        # A norm follows the feed-forward module, so that cannot start at zero.
        super().__init__(width, config, scales._replace(output=scales.output or scales.inner))
        self.gate_up = Linear(width, config.copy_gate.hidden, True, scales.inner)
        self.gate_down = Linear(config.copy_gate.hidden, width, True, scales.inner)
        nn.init.constant_(self.gate_down.bias, CLOSED)

    def forward(
        self, x: Tensor, scope: Scope, context: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Routes]]:
        keys = x if context is None else context
        update, attention_routes = self._attend(x, keys, keys, scope)
        attended = self._write(self.attention_norm, x, update, None)
        new, routes = self.feed_forward(attended, attended, scope)
        new = self.feed_forward_norm(F.dropout(new, self.dropout, self.training).to(x.dtype))
        gate = self.gate_down(self.gate_up(attended).relu()).sigmoid()
        return x.lerp(new.to(x.dtype), gate.to(x.dtype)), attention_routes | routes
