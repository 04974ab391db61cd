"""The experts of released sparse models, and of an upcycled MLP."""

import torch
from torch import Tensor, nn

from loopfold.config.feed_forward import SoftmaxMoE
from loopfold.kernels.experts import expert_product
from loopfold.nn.feed_forward import ACTIVATIONS
from loopfold.nn.frame import Scope
from loopfold.nn.layers import InitScales
from loopfold.nn.routing import Router, Routes


class SoftmaxExperts(nn.Module):
    """If they are gated, `up` holds each expert's gate matrix and then its up matrix."""

    def __init__(self, width: int, config: SoftmaxMoE, scales: InitScales) -> None:
        super().__init__()
        assert config.hidden and config.experts
        experts, hidden, self.config = config.experts, config.hidden, config
        columns = 2 * hidden if config.gated else hidden
        self.router = Router(width, 1, config, scales.inner)
        self.up = nn.Parameter(torch.empty(experts, width, columns))
        self.down = nn.Parameter(torch.empty(experts, hidden, width))
        nn.init.normal_(self.up, std=scales.inner / width**0.5)
        nn.init.normal_(self.down, std=scales.output / hidden**0.5)
        self.up_bias = nn.Parameter(torch.zeros(experts * columns)) if config.bias else None
        self.down_bias = nn.Parameter(torch.zeros(experts * width)) if config.bias else None

    @property
    def is_fused(self) -> bool:
        """Whether the kernel knows the activation, and so does both products in one call."""
        config = self.config
        return not config.bias and config.activation == ("silu" if config.gated else "relu")

    def forward(self, routing: Tensor, x: Tensor, scope: Scope) -> tuple[Tensor, dict[str, Routes]]:
        routes, flat = self.router(routing, scope.queries), x.flatten(0, 1)
        if self.is_fused:
            weights = self.up, self.down
            y = expert_product(
                flat, routes.chosen, routes.gates, *weights, flat.shape[0], scope.relay
            )
        else:
            y = self._in_two_products(flat, routes.chosen.flatten(), routes.gates.flatten(), scope)
        return y.view_as(x), {"feed_forward": routes}

    def _in_two_products(self, x: Tensor, chosen: Tensor, gates: Tensor, scope: Scope) -> Tensor:
        experts, activate = self.up.shape[0], ACTIVATIONS[self.config.activation]
        ones = torch.ones_like(gates)
        hidden = expert_product(x, chosen, ones, self.up, None, chosen.shape[0], scope.relay)
        if self.up_bias is not None:
            hidden = hidden + self.up_bias.view(experts, -1)[chosen]
        if self.config.gated:
            gate, up = hidden.chunk(2, 1)
            hidden = activate(gate.contiguous()) * up
        else:
            hidden = activate(hidden)
        y = expert_product(hidden, chosen, gates, self.down, None, x.shape[0], scope.relay)
        if self.down_bias is None:
            return y
        biases = self.down_bias.view(experts, -1)[chosen] * gates[:, None]
        return y + biases.view(x.shape[0], -1, x.shape[1]).sum(1)
