"""Softmax attention, dense or with SwitchHead's experts, its variants, and rotary positions."""

import torch
from torch import Tensor, nn

from loopfold.config.attention import Attention, DistanceBias, Heads, SwitchHead, Window
from loopfold.kernels.attention import attention, ranged_attention, sdpa
from loopfold.kernels.experts import expert_product
from loopfold.kernels.int8 import Int8Weight
from loopfold.kernels.key_ranges import KeyRanges
from loopfold.kernels.operators import is_exporting
from loopfold.kernels.rowwise import Angles, qk_norm_and_rope
from loopfold.nn.experts import Router, Routes
from loopfold.nn.layers import InitScales, Linear, RMSNorm
from loopfold.nn.module_tools import is_plain_linear
from loopfold.nn.sequence import BlockContext, EncoderSequenceInfo, SequenceInfo, ceil_div

QUERY_KEY_EPS = 1e-6


class HeadedAttention(nn.Module):
    """The base of all attention with heads, which projects and rotates queries and keys."""

    def __init__(self, width: int, config: Heads, scales: InitScales) -> None:
        super().__init__()
        self.config = config
        self.heads, self.size = config.shape
        self.query = Linear(width, self.heads * self.size, config.has_bias, scales.inner)
        self.key = Linear(width, config.cached_heads * self.size, config.has_bias, scales.inner)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, head_size={self.size}"

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scope: BlockContext) -> Tensor:
        """Projects queries and keys, and mixes the values into [batch, sequence, heads, size]."""
        return self.mix(*self.heads_of(queries, keys, values, scope), scope).transpose(1, 2)

    def heads_of(
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: BlockContext
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns q, k and v as [batch, heads, sequence, size], with the cached k and v first."""
        q, k = self.project(queries, keys, scope)
        q, k = self._norm_and_rotate(q, scope.queries), self._norm_and_rotate(k, scope.keys)
        v = values.unflatten(-1, (-1, self.size)).transpose(1, 2).to(k.dtype)
        if scope.slot is not None:
            k, v = scope.slot.extend([k, v], scope.keys.index, scope.keys.past + scope.keys.size)
        return q, k, v

    def project(self, queries: Tensor, keys: Tensor, scope: BlockContext) -> tuple[Tensor, Tensor]:
        return scope.through("query", self.query, queries), scope.through("key", self.key, keys)

    def mix(self, q: Tensor, k: Tensor, v: Tensor, scope: BlockContext) -> Tensor:
        """Returns the attention of q over k and v. All four are [batch, heads, sequence, size].

        q and k are already normalised and rotated. k and v may have fewer heads than q.
        """
        dropout, queries = self.config.dropout if self.training else 0, scope.queries
        if not scope.is_causal:
            return attention(q, k, v, scope.seen[:, None, None], dropout)
        if queries is scope.keys and queries.past == 0 and queries.begins is None:
            return attention(q, k, v, None, dropout)  # padding comes last, so no real state sees it
        return ranged_attention(q, k, v, causal_ranges(scope), dropout)

    def _norm_and_rotate(self, x: Tensor, info: SequenceInfo) -> Tensor:
        x = x.unflatten(-1, (-1, self.size))
        eps = QUERY_KEY_EPS if self.config.query_key_norm else None
        return qk_norm_and_rope(x, eps, angles_of(info, self.config, x.dtype)).transpose(1, 2)


def causal_ranges(scope: BlockContext) -> KeyRanges:
    """Returns the keys up to each query's own, within its document."""
    info = scope.queries
    end = info.index + 1
    first = torch.zeros_like(end) if info.begins is None else ceil_div(info.begins, info.stride)
    return KeyRanges(first, end)


class DenseAttention(HeadedAttention):
    """Multi-head attention, which a part of your own can extend by overriding `mix`.

    It is built from the model's `width`, a `Heads` config and the initial `scales`. `forward` takes
    states [batch, sequence, width] for the queries, keys and values, and the visit's `scope`. It
    returns the update to the state, and an empty dict of routes.
    """

    def __init__(self, width: int, config: Heads, scales: InitScales) -> None:
        super().__init__(width, config, scales)
        self.value = Linear(width, config.cached_heads * self.size, config.has_bias, scales.inner)
        self.output = Linear(self.heads * self.size, width, config.has_bias, scales.output)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        if self._may_skip_keys(scope):
            return self.output(self._for_one_query(queries, keys, values, scope)), {}
        mixed = self.attend(queries, keys, scope.through("value", self.value, values), scope)
        return scope.through("output", self.output, mixed.flatten(2)), {}

    def _may_skip_keys(self, scope: BlockContext) -> bool:
        config = self.config
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        linear_keys = config.kind == "dense" and not (config.rotary or config.query_key_norm)
        alone = scope.queries.size == 1 and isinstance(scope.visible, Tensor)
        fits = linear_keys and alone and config.cached_heads == self.heads
        return fits and is_plain_linear(self.key) and is_plain_linear(self.value)

    def _for_one_query(
        self, query: Tensor, keys: Tensor, values: Tensor, scope: BlockContext
    ) -> Tensor:
        """Attends for a single query without projecting the keys and values of every state.

        The query is multiplied by the keys' matrix, and the values are projected after they are
        mixed. The keys' bias would add the same to every score.
        """
        by_head = self.heads, self.size
        q = self.query(query).unflatten(-1, by_head)
        q = torch.einsum("rihs,hsw->rihw", q, self.key.weight.unflatten(0, by_head))
        seen = scope.seen[:, None, None]
        mixed = sdpa(q, keys[:, None], values[:, None], seen, scale=self.size**-0.5)
        v = torch.einsum("rihw,hsw->rihs", mixed, self.value.weight.unflatten(0, by_head))
        return v.flatten(2) if self.value.bias is None else v.flatten(2) + self.value.bias


class NormedAttention(DenseAttention):
    """Dense attention whose norms of queries and keys have learned weights."""

    def __init__(self, width: int, config: Attention, scales: InitScales) -> None:
        super().__init__(width, config, scales)
        assert config.learned_norm
        eps = config.learned_norm.eps
        self.query_norm, self.key_norm = (RMSNorm(size, eps) for size in config.norm_sizes)

    def project(self, queries: Tensor, keys: Tensor, scope: BlockContext) -> tuple[Tensor, Tensor]:
        norms = scope.norm("query_norm", self.query_norm), scope.norm("key_norm", self.key_norm)
        q, k = (
            norm(x.unflatten(-1, (-1, *norm.normalized_shape)))
            for norm, x in zip(norms, super().project(queries, keys, scope), strict=True)
        )
        return q.flatten(2), k.flatten(2)

    def _may_skip_keys(self, scope: BlockContext) -> bool:
        return False


class SwitchHeadAttention(HeadedAttention):
    """Attention in which each head routes among its own value experts and output experts."""

    def __init__(self, width: int, config: SwitchHead, scales: InitScales) -> None:
        super().__init__(width, config, scales)
        self.scales, experts = scales, self.heads * config.experts
        self.value_router = None
        if config.value_router:
            self.value_router = Router(width, self.heads, config, scales.inner)
        self.output_router = Router(width, self.heads, config, scales.inner)
        self.value_experts = nn.Parameter(torch.empty(experts, width, self.size))
        self.output_experts = nn.Parameter(torch.empty(experts, self.size, width))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.value_experts.normal_(std=self.scales.inner / self.value_experts.shape[1] ** 0.5)
        self.output_experts.normal_(std=self.scales.output / (self.heads * self.size) ** 0.5)
        if self.scales.unit_experts and not self.value_experts.is_meta:
            for weight in (self.value_experts, self.output_experts):
                unit = weight / weight.norm(dim=0)
                weight.copy_(unit * weight.std() / unit.std())

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        """Routers read `queries` and `keys`; only the value experts read `values`."""
        routes = {"output": self.output_router(queries, scope.queries)}
        if self.value_router is not None:
            routes["value"] = self.value_router(keys, scope.keys)
        project = self._by_one_product if self._is_dense(values) else self._by_experts
        v = project(values, routes.get("value"), self.value_experts, scope)
        mixed = self.attend(queries, keys, v, scope)
        return project(mixed, routes["output"], self.output_experts, scope), routes

    def _is_dense(self, x: Tensor) -> bool:
        """Whether to use one dense product, which a GPU does faster if each head has one expert."""
        experts = self.value_experts
        return len(experts) == self.heads and not (x.is_cpu or isinstance(experts, Int8Weight))

    def _by_experts(
        self, x: Tensor, routes: Routes | None, experts: Tensor, scope: BlockContext
    ) -> Tensor:
        """Maps [batch, sequence, width] to all heads side by side, or the heads back to that."""
        states = x.shape[0] * x.shape[1]
        if routes is None:
            chosen = torch.arange(self.heads, device=x.device).expand(states, -1)
            gates = x.new_ones(chosen.shape)
        else:
            chosen, gates = routes.chosen, routes.gates
        outputs = states * self.heads if x.ndim == 3 else states
        y = expert_product(x.flatten(0, -2), chosen, gates, experts, None, outputs, scope.relay)
        return y.view(*x.shape[:2], -1)

    def _by_one_product(
        self, x: Tensor, routes: Routes | None, experts: Tensor, scope: BlockContext
    ) -> Tensor:
        if x.ndim == 3:
            v = (x @ experts.transpose(0, 1).flatten(1)).unflatten(-1, (self.heads, self.size))
            return (v if routes is None else v * routes.gates.to(v.dtype)).flatten(2)
        assert routes is not None
        return (x * routes.gates.to(x.dtype)).flatten(2) @ experts.flatten(0, 1)


class WindowAttention(DenseAttention):
    """Sliding-window attention, which reads only the nearest states."""

    config: Window

    def mix(self, q: Tensor, k: Tensor, v: Tensor, scope: BlockContext) -> Tensor:
        ranges = (_behind if scope.is_causal else _around)(scope, self.config.span)
        return ranged_attention(q, k, v, ranges, self.config.dropout if self.training else 0)


def _behind(scope: BlockContext, span: int) -> KeyRanges:
    first, end, *_ = causal_ranges(scope)
    band = None if scope.keys.cached else (span - 1, 0)
    return KeyRanges(first.maximum(end - span), end, None, band)


def _around(scope: BlockContext, span: int) -> KeyRanges:
    queries, keys = scope.queries, scope.keys
    lead = keys.stride - 1 if isinstance(keys, EncoderSequenceInfo) and keys.separate_cls else 0

    def keys_before(position: Tensor) -> Tensor:
        return ceil_div(position + lead, keys.stride).where(position > 0, 0)

    own, reach = queries.positions, span * keys.stride
    band = (span, span) if queries is keys else None
    return KeyRanges(keys_before(own - reach + 1), keys_before(own + reach), scope.seen, band)


class DistanceBiasAttention(DenseAttention):
    """Attention whose scores have a bias for the distance between two states, as in MPNet.

    MPNet's blocks share one table. Here each has a copy, which is frozen to keep them equal.
    """

    config: DistanceBias
    table: Tensor  # [heads, 2 × reach + 1], from a key far behind the query to one far ahead

    def __init__(self, width: int, config: DistanceBias, scales: InitScales) -> None:
        super().__init__(width, config, scales)
        self.register_buffer("table", torch.zeros(self.heads, 2 * config.reach + 1))

    def mix(self, q: Tensor, k: Tensor, v: Tensor, scope: BlockContext) -> Tensor:
        reach = self.config.reach
        behind = scope.queries.positions[0, :, None] - scope.keys.positions[0]  # [queries, keys]
        bias = self.table[:, reach - behind.clamp(-reach, reach)].to(q.dtype)
        bias = bias.where(scope.seen[:, None, None], -torch.inf)
        return attention(q, k, v, bias, self.config.dropout if self.training else 0)


def angles_of(info: SequenceInfo, config: Heads, dtype: torch.dtype) -> Angles | None:
    """Returns RoPE's cosines and sines for the states. They are made once for all visits."""
    if config.rotated_pairs == 0:
        return None
    key = config.rotated_pairs, config.rotary_base, config.rotary_scaling
    if torch.compiler.is_compiling():  # it stores none, so that all visits are one graph
        cos, sin = info.angles.get((*key, torch.float32)) or _angles(info, config)
        return cos.to(dtype), sin.to(dtype)
    if (*key, dtype) not in info.angles:
        cos, sin = _angles(info, config)
        info.angles[*key, dtype] = cos.to(dtype), sin.to(dtype)
    return info.angles[*key, dtype]


def frequencies(config: Heads, device: torch.device) -> Tensor:
    """Returns the angle [pairs] by which RoPE turns each pair of channels at each position."""
    precise = torch.float32 if device.type == "mps" else torch.float64
    steps = torch.arange(config.rotated_pairs, device=device, dtype=precise)
    plain = config.rotary_base ** (-steps / config.rotated_pairs)
    if (scaling := config.rotary_scaling) is None:
        return plain
    turns = scaling.context * plain / (2 * torch.pi)
    kept = ((turns - scaling.low) / (scaling.high - scaling.low)).clamp(0, 1)
    return plain * (kept + (1 - kept) / scaling.factor)


def _angles(info: SequenceInfo, config: Heads) -> Angles:
    positions = info.positions
    angles = positions[..., None, None] * frequencies(config, positions.device)
    if is_exporting():  # most versions of ONNX Runtime have no cosine in float64
        return (angles + torch.pi / 2).sin(), angles.sin()
    return angles.cos(), angles.sin()
