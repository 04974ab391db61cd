"""The dense MLP and σ-MoE.

The experts of released sparse models, and of an upcycled MLP.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.feed_forward import MLP, SigmaMoE, SoftmaxMoE
from loopfold.kernels.dense import gelu_tanh_
from loopfold.kernels.experts import expert_product
from loopfold.kernels.rowwise import squared_relu
from loopfold.nn.layers import InitScales, Linear
from loopfold.nn.routing import Router, Routes
from loopfold.nn.sequence import BlockContext

# Each is given a fresh tensor, which it may overwrite.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": squared_relu,
    "gelu": F.gelu,
    "gelu_tanh": gelu_tanh_,
    "silu": F.silu,
    "tanh": torch.tanh,
}


class DenseFeedForward(nn.Module):
    def __init__(self, width: int, config: MLP, scales: InitScales) -> None:
        super().__init__()
        assert config.hidden
        self.activation = config.activation
        self.gate = (
            Linear(width, config.hidden, config.bias, scales.inner) if config.gated else None
        )
        self.up = Linear(width, config.hidden, config.bias, scales.inner)
        self.down = Linear(config.hidden, width, config.bias, scales.output)

    def forward(
        self, routing: Tensor, x: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        activate = ACTIVATIONS[self.activation]
        hidden = activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x)
        return self.down(hidden), {}


class ExpertFeedForward(nn.Module):
    def __init__(self, width: int, config: SigmaMoE, scales: InitScales) -> None:
        super().__init__()
        assert config.hidden and config.experts
        self.scales = scales
        self.router = Router(width, 1, config, scales.inner)
        self.up = nn.Parameter(torch.empty(config.experts, width, config.hidden))
        self.down = nn.Parameter(torch.empty(config.experts, config.hidden, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        experts, width, hidden = self.up.shape
        nn.init.normal_(self.up, std=self.scales.inner / width**0.5)
        nn.init.normal_(self.down, std=self.scales.output / (experts * hidden) ** 0.5)

    def forward(
        self, routing: Tensor, x: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        routes = self.router(routing, scope.queries)
        flat = x.flatten(0, 1)
        y = expert_product(
            flat, routes.chosen, routes.gates, self.up, self.down, flat.shape[0], scope.relay
        )
        return y.view_as(x), {"feed_forward": routes}


class SharedExpertFeedForward(ExpertFeedForward):
    """The experts that are always on are together one dense MLP."""

    def __init__(self, width: int, config: SigmaMoE, scales: InitScales) -> None:
        super().__init__(width, config, scales)
        assert config.hidden
        dense = MLP(hidden=config.shared * config.hidden, activation="relu")
        self.shared = DenseFeedForward(width, dense, scales)

    def forward(
        self, routing: Tensor, x: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        y, routes = super().forward(routing, x, scope)
        return y + self.shared(routing, x, scope)[0], routes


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

    def forward(
        self, routing: Tensor, x: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        routes, flat = self.router(routing, scope.queries), x.flatten(0, 1)
        if self.is_fused:
            weights = self.up, self.down
            y = expert_product(
                flat, routes.chosen, routes.gates, *weights, flat.shape[0], scope.relay
            )
        else:
            y = self._in_two_products(flat, routes.chosen.flatten(), routes.gates.flatten(), scope)
        return y.view_as(x), {"feed_forward": routes}

    def _in_two_products(
        self, x: Tensor, chosen: Tensor, gates: Tensor, scope: BlockContext
    ) -> Tensor:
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
