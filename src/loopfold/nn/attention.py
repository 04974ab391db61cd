"""Dense attention and SwitchHead. They differ only in how values are made and written back."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.parts import Attention, SwitchHead
from loopfold.kernels.attention import attention
from loopfold.kernels.experts import expert_product
from loopfold.nn.frame import Frame, Scope
from loopfold.nn.layers import Linear, Start
from loopfold.nn.rotary import rotate
from loopfold.nn.routing import Router, Routes


class _Heads(nn.Module):
    def __init__(self, width: int, config: Attention | SwitchHead, start: Start) -> None:
        super().__init__()
        self.config = config
        self.heads, self.size = config.shape
        self.biased = isinstance(config, Attention) and config.bias
        self.query = Linear(width, self.heads * self.size, self.biased, start.inner)
        self.key = Linear(width, config.cached_heads * self.size, self.biased, start.inner)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scope: Scope) -> Tensor:
        """Projects queries and keys, and mixes the values into [rows, states, heads, size]."""
        q = self._place(self.query(queries), scope.queries)
        k = self._place(self.key(keys), scope.keys)
        v = values.unflatten(-1, (-1, self.size)).transpose(1, 2).to(k.dtype)
        if scope.slot is not None:
            k, v = scope.slot.extend(k, v, scope.keys.index, scope.keys.past + scope.keys.size)
        return attention(q, k, v, _mask(scope)).transpose(1, 2)

    def _place(self, x: Tensor, frame: Frame) -> Tensor:
        x = x.unflatten(-1, (-1, self.size))
        if self.config.query_key_norm:
            x = F.rms_norm(x, (self.size,), eps=1e-6)
        return rotate(x, frame, self.config).transpose(1, 2)


def _mask(scope: Scope) -> Tensor | None:
    """[rows or 1, 1, queries or 1, keys], or None for the plain causal triangle."""
    queries, keys = scope.queries, scope.keys
    if isinstance(scope.visible, Tensor):
        return (keys.real & scope.visible)[:, None, None]
    if scope.visible == "full":
        return keys.real[:, None, None]
    if queries is keys and keys.past == 0:
        return None  # padding comes last, so no real state can see it
    positions = keys.stride * torch.arange(keys.past + keys.size, device=keys.start.device)
    return positions <= queries.positions[:, None, :, None]


class DenseAttention(_Heads):
    def __init__(self, width: int, config: Attention, start: Start) -> None:
        super().__init__(width, config, start)
        self.value = Linear(width, config.cached_heads * self.size, config.bias, start.inner)
        self.output = Linear(self.heads * self.size, width, config.bias, start.output)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: Scope
    ) -> tuple[Tensor, dict[str, Routes]]:
        return self.output(self.attend(queries, keys, self.value(values), scope).flatten(2)), {}


class SwitchHeadAttention(_Heads):
    """Each head has its own value experts and output experts, chosen independently."""

    def __init__(self, width: int, config: SwitchHead, start: Start) -> None:
        super().__init__(width, config, start)
        self.start, experts = start, self.heads * config.experts
        self.value_router = None
        if config.value_router:
            self.value_router = Router(width, self.heads, config, start.inner)
        self.output_router = Router(width, self.heads, config, start.inner)
        self.value_experts = nn.Parameter(torch.empty(experts, width, self.size))
        self.output_experts = nn.Parameter(torch.empty(experts, self.size, width))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.value_experts.normal_(std=self.start.inner / self.value_experts.shape[1] ** 0.5)
        self.output_experts.normal_(std=self.start.output / (self.heads * self.size) ** 0.5)
        if self.start.unit_experts:
            for weight in (self.value_experts, self.output_experts):
                unit = weight / weight.norm(dim=0)
                weight.copy_(unit * weight.std() / unit.std())

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: Scope
    ) -> tuple[Tensor, dict[str, Routes]]:
        """Routers read `queries` and `keys`; only the value experts read `values`."""
        routes = {"output": self.output_router(queries, scope.queries)}
        flat = values.flatten(0, 1)
        if self.value_router is None:
            chosen = torch.arange(self.heads, device=flat.device).expand(len(flat), -1)
            gates = flat.new_ones(chosen.shape)
        else:
            routes["value"] = self.value_router(keys, scope.keys)
            chosen, gates = routes["value"][:2]
        rows = len(flat) * self.heads
        v = expert_product(flat, chosen, gates, self.value_experts, None, rows, scope.relay)
        mixed = self.attend(queries, keys, v.view(*values.shape[:2], -1), scope).flatten(0, 2)
        chosen, gates = routes["output"][:2]
        rows = len(mixed) // self.heads
        y = expert_product(mixed, chosen, gates, self.output_experts, None, rows, scope.relay)
        return y.view_as(queries), routes
