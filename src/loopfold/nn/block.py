"""The transformer block, and its variants with a copy gate or with more norms."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.stage import StageConfig
from loopfold.nn.extras import checked_pair
from loopfold.nn.layers import InitScales, Linear, build_norm
from loopfold.nn.module_tools import first_change, outline
from loopfold.nn.sequence import BlockContext, SequenceInfo, take

CLOSED = -3.0  # a copy gate's initial bias, so that a new block mostly copies


class Block(nn.Module):
    """Attention and a feed-forward module, each with a residual connection and a norm."""

    def __init__(self, width: int, config: StageConfig, scales: InitScales) -> None:
        super().__init__()
        attention, feed_forward = config.parts
        self.placement, self.dropout = config.norm.placement, config.dropout
        self.attention_norm = build_norm(
            config.norm if config.normalises_attention else None, width
        )
        self.attention, self._keeps_cache = attention.build(width, scales), attention.keeps_cache
        self.feed_forward_norm = build_norm(
            config.norm if config.normalises_feed_forward else None, width
        )
        self.feed_forward = feed_forward.build(width, scales)
        self._own_kinds = [part.kind if part.is_own else None for part in config.parts]
        if scales.redraw:
            scales.redraw(self)
        self._built = outline(self)

    def is_as_built(self) -> bool:
        """Whether it is still what its config built, so that a kernel may stand in for it."""
        return type(self) is Block and not first_change(self, self._built)

    def extra_repr(self) -> str:
        return f"norm_placement={self.placement!r}, dropout={self.dropout}"

    def forward(
        self, x: Tensor, scope: BlockContext, context: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        """Updates x [batch, sequence, width] from `context`, which is x itself unless given."""
        norm = scope.norm("attention_norm", self.attention_norm)
        queries, values = self._read(norm, x)
        keys, values = (queries, values) if context is None else self._read(norm, context)
        update, attention_routes = self._attend(queries, keys, values, scope)
        first, second = (None, None) if scope.scales is None else scope.scales
        x = self._write(norm, x, update, first)

        norm = scope.norm("feed_forward_norm", self.feed_forward_norm)
        update, routes = self._transform(*self._read(norm, x), scope)
        return self._write(norm, x, update, second), attention_routes | routes

    def _transform(
        self, routing: Tensor, x: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Any]]:
        return checked_update(self.feed_forward(routing, x, scope), x, self._own_kinds[1])

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Any]]:
        """Runs the attention. One that knows no cache is run again on all its earlier inputs."""
        if self._keeps_cache or scope.slot is None:
            found = self.attention(queries, keys, values, scope)
            return checked_update(found, queries, self._own_kinds[0])
        info, end = scope.keys, scope.keys.past + scope.keys.size
        kept = scope.slot.extend([keys[:, None], values[:, None]], info.index, end)
        keys, values = (part[:, 0] for part in kept)
        start = info.start.new_zeros(1)
        whole = SequenceInfo(start, start + end, end, info.stride)
        scope = BlockContext(whole, whole, number=scope.number, adapters=scope.adapters)
        update, _ = self.attention(keys, keys, values, scope)
        return take(update, info.index), {}

    def _read(self, norm: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a sublayer's input for routers, queries and keys, and its input for values."""
        routing = x if self.placement == "post" else norm(x)
        return routing, x if self.placement == "peri" else routing

    def _write(self, norm: nn.Module, x: Tensor, update: Tensor, scale: Tensor | None) -> Tensor:
        x = self._add(x, update, scale)
        return norm(x) if self.placement == "post" else x

    def _add(self, x: Tensor, update: Tensor, scale: Tensor | None) -> Tensor:
        update = F.dropout(update, self.dropout, self.training)
        return x + (update if scale is None else scale * update)


def checked_update(result: Any, x: Tensor, own_kind: str | None) -> tuple[Tensor, dict[str, Any]]:
    """Returns a sublayer's update to x and its dict, which are checked if the part is a user's."""
    if own_kind is None:
        return result
    update = result[0] if isinstance(result, tuple) and result else None
    sizes = zip(getattr(update, "shape", ())[::-1], x.shape[::-1], strict=False)
    broadcasts = isinstance(update, Tensor) and all(own in (size, 1) for own, size in sizes)
    shape = getattr(update, "shape", ())[-x.ndim :] if broadcasts else ()
    return checked_pair(result, shape or x.shape, own_kind)


class CopyGateBlock(Block):
    """The Neural Data Router's block, in which a state may wait unchanged for a later pass.

    With a = norm(x + attention(x)), it gives (1 − g) x + g norm(feed_forward(a)). The gate g has a
    value for each channel, from a second MLP of a.
    """

    def __init__(self, width: int, config: StageConfig, scales: InitScales) -> None:
        assert config.copy_gate and config.copy_gate.hidden
        # A norm follows the feed-forward module, so that cannot start at zero.
        super().__init__(width, config, scales._replace(output=scales.output or scales.inner))
        self.gate_up = Linear(width, config.copy_gate.hidden, True, scales.inner)
        self.gate_down = Linear(config.copy_gate.hidden, width, True, scales.inner)
        nn.init.constant_(self.gate_down.bias, CLOSED)

    def forward(
        self, x: Tensor, scope: BlockContext, context: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        keys = x if context is None else context
        update, attention_routes = self._attend(x, keys, keys, scope)
        attended = self._write(self.attention_norm, x, update, None)
        new, routes = self._transform(attended, attended, scope)
        new = self.feed_forward_norm(F.dropout(new, self.dropout, self.training).to(x.dtype))
        gate = self.gate_down(self.gate_up(attended).relu()).sigmoid()
        return x.lerp(new.to(x.dtype), gate.to(x.dtype)), attention_routes | routes


class SandwichBlock(Block):
    """A block with a norm on both sides of each sublayer, which bounds a long loop's state.

    `sandwich` gives x + norm(f(norm(x))), and `pre-post` gives norm(x + f(norm(x))).
    """

    def __init__(self, width: int, config: StageConfig, scales: InitScales) -> None:
        if config.norm.placement == "sandwich":  # a norm of zeros has a huge gradient
            scales = scales._replace(output=scales.output or scales.inner)
        super().__init__(width, config, scales)
        self.attention_output_norm = build_norm(config.norm, width)
        self.feed_forward_output_norm = build_norm(config.norm, width)

    def _write(self, norm: nn.Module, x: Tensor, update: Tensor, scale: Tensor | None) -> Tensor:
        is_attention = norm is self.attention_norm
        after = self.attention_output_norm if is_attention else self.feed_forward_output_norm
        if self.placement == "sandwich":
            return self._add(x, after(update.to(x.dtype)), scale)
        return after(self._add(x, update, scale))
