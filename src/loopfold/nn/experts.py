"""Mixtures of experts: the router, its balancing loss, and the sparse feed-forward modules."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.attention import SwitchHead
from loopfold.config.feed_forward import MLP, SigmaMoE, SoftmaxMoE
from loopfold.kernels.dense import linear
from loopfold.kernels.experts import expert_product, top_k
from loopfold.nn.layers import ACTIVATIONS, DenseFeedForward, InitScales
from loopfold.nn.sequence import BlockContext, SequenceInfo


class Routes(NamedTuple):
    """The experts that a router chose for each state, and their gates."""

    chosen: Tensor  # [batch, sequence, heads, active], numbered across heads
    gates: Tensor  # the same shape
    usage: Tensor | None  # in training, [batch, heads, experts]: the softmax, summed over states
    balance: float  # the weight of this router's balancing loss


class Router(nn.Module):
    """Picks each head's highest-scoring experts, and gates them by sigmoids or by a softmax."""

    def __init__(self, width: int, heads: int, config: SigmaMoE | SwitchHead, scale: float) -> None:
        super().__init__()
        assert config.experts and config.active
        self.experts, self.active = config.experts, config.active
        self.heads, self.config, self.std = heads, config, scale / width**0.5
        self.weight = nn.Parameter(torch.empty(heads * config.experts, width))
        self.reset_parameters()

    def extra_repr(self) -> str:
        return f"experts={self.experts}, active={self.active}, heads={self.heads}"

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.weight.is_meta:
            return
        # Equal lengths, so that no expert starts with an advantage.
        drawn = self.weight.normal_(std=self.std)
        unit = drawn / drawn.norm(dim=1, keepdim=True)
        std = drawn.std(dim=1, keepdim=True) if self.config.kind == "switchhead" else drawn.std()
        self.weight.copy_(unit * std / unit.std())

    def forward(self, x: Tensor, info: SequenceInfo) -> Routes:
        config, scores = self.config, self._scores(x).unflatten(-1, (self.heads, self.experts))
        precise = torch.promote_types(scores.dtype, torch.float32)
        usage = None
        if self.training:
            usage = (scores.softmax(-1, dtype=precise) * info.real[..., None, None]).sum(1)
        if self.training and config.expert_dropout:
            # If too few experts are left, a dropped one is chosen, and its gate is zero.
            dropped = torch.rand_like(scores, dtype=precise) < config.expert_dropout
            scores = scores.masked_fill(dropped, -torch.inf)
        chosen = top_k(scores, self.active)
        gates = self._gates(scores.to(precise), chosen)
        first_of_head = self.experts * torch.arange(self.heads, device=x.device)
        return Routes(chosen + first_of_head[:, None], gates, usage, config.balance)

    def _gates(self, scores: Tensor, chosen: Tensor) -> Tensor:
        if self.config.weighting == "sigmoid":
            return scores.gather(-1, chosen).sigmoid()
        scores = scores.clamp_min(torch.finfo(scores.dtype).min)  # all may have been dropped
        if self.config.weighting == "softmax":
            return scores.softmax(-1).gather(-1, chosen)
        return scores.gather(-1, chosen).softmax(-1)

    def _scores(self, x: Tensor) -> Tensor:
        outputs = self.weight.shape[0]
        if x.is_cuda and outputs % 8 and torch.is_grad_enabled():
            # cuBLAS's fast kernels need every side to be a multiple of 8.
            return F.linear(x, F.pad(self.weight, (0, 0, 0, -outputs % 8)))[..., :outputs]
        return linear(x, self.weight)


class Balance:
    """Collects every router's usage over one forward call.

    It is no dict and no dataclass, because FSDP hands a module copies of those.
    """

    def __init__(self) -> None:
        self.by_router: dict[Hashable, tuple[float, list[Tensor]]] = {}
        self.only: tuple[Tensor, int] | None = None  # the rows still looping, and the batch size

    def add(self, router: Hashable, routes: Routes) -> None:
        if (usage := routes.usage) is None:
            return
        if self.only:
            rows, batch = self.only
            usage = usage.new_zeros(batch, *usage.shape[1:]).index_put((rows,), usage)
        self.by_router.setdefault(router, (routes.balance, []))[1].append(usage)

    def loss(self, zero: Tensor) -> Tensor:
        """Returns the sum of the routers' weighted losses, or `zero` if there are none."""
        routers = self.by_router.values()
        return sum((weight * _balancing_loss(usages) for weight, usages in routers), zero)


def _balancing_loss(usages: list[Tensor]) -> Tensor:
    """Returns the negative entropy of one router's mean choice in each row, over all its visits."""
    usage = torch.stack(usages).sum(0)
    tiny = torch.finfo(usage.dtype).tiny ** 0.5  # the floor keeps logs and gradients finite
    mean = usage / usage.sum(-1, keepdim=True).clamp_min(0.5)  # a row of padding sums to zero
    return (mean * mean.clamp_min(tiny).log()).sum(-1).mean()


class ExpertFeedForward(nn.Module):
    """MoEUT's σ-MoE, in which each state goes through a few of many small ReLU MLPs."""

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
    """A σ-MoE with shared experts, which are always on and so together are one dense MLP."""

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
    """The experts of pretrained sparse models, and of an upcycled MLP.

    If they are gated, `up` holds each expert's gate matrix and then its up matrix.
    """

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
        chosen, gates = routes.chosen, routes.gates
        if self.is_fused:
            y = expert_product(flat, chosen, gates, self.up, self.down, flat.shape[0], scope.relay)
        else:
            y = self._in_two_products(flat, chosen.flatten(), gates.flatten(), scope)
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
