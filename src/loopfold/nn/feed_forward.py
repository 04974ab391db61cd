"""The dense MLP and σ-MoE."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.feed_forward import MLP, SigmaMoE
from loopfold.kernels.dense import gelu_tanh_
from loopfold.kernels.experts import expert_product
from loopfold.kernels.rowwise import squared_relu
from loopfold.nn.frame import Scope
from loopfold.nn.layers import InitScales, Linear
from loopfold.nn.routing import Router, Routes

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

    def forward(self, routing: Tensor, x: Tensor, scope: Scope) -> tuple[Tensor, dict[str, Routes]]:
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

    def forward(self, routing: Tensor, x: Tensor, scope: Scope) -> tuple[Tensor, dict[str, Routes]]:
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

    def forward(self, routing: Tensor, x: Tensor, scope: Scope) -> tuple[Tensor, dict[str, Routes]]:
        y, routes = super().forward(routing, x, scope)
        return y + self.shared(routing, x, scope)[0], routes
