"""Applies a plan from `config.relayout` to a model's weights, or gives an encoder another head."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfold.config.attention import Attention, Heads, Window
from loopfold.config.feed_forward import SoftmaxMoE
from loopfold.config.model import ModelConfig
from loopfold.config.relayout import Origin, Place, Strides, Width, relayout, width_of, with_width
from loopfold.models.base import Model
from loopfold.models.encoder import Encoder
from loopfold.nn.module_tools import skeleton

ROUTER_DEVIATION = 0.02
SUBLAYERS = "attention", "feed_forward"  # in the order of a `Width`

Merits = Mapping[tuple[Place, int], Tensor]  # of each head or hidden unit, by block and sublayer


def relaid_weights(
    model: Model, config: ModelConfig, sources: Sequence[Origin], merits: Merits | None = None
) -> dict[str, Tensor]:
    """Returns the state dict for a plan. A weight that stays as it was is shared with `model`.

    A narrowed block keeps the heads and hidden units that have the greatest `merits`.
    """
    weights = {k: w for k, w in model.state_dict().items() if not k.startswith("trunk.stages.")}
    old_stages: Any = model.trunk.stages
    for index, (source, stage) in enumerate(zip(sources, config.stages, strict=True)):
        own: dict[str, Tensor] = {}
        for number, places in enumerate(source.blocks if stage.shares is None else ()):
            tied = [old_stages[model.config.owner(n)].blocks[at].state_dict() for n, at in places]
            block = {name: _mean([one[name] for one in tied]) for name in tied[0]}
            if isinstance(stage.feed_forward, SoftmaxMoE) and "feed_forward.up.weight" in block:
                block = _upcycled(block, stage.feed_forward)
            if source.width and merits:
                (old_stage, at), *_ = places
                place = model.config.owner(old_stage), at
                block = _narrowed(block, model.config, place, source.width, merits)
            own |= {f"blocks.{number}.{name}": weight for name, weight in block.items()}
        if stage.loop.repeat_scale is not None:
            own["repeat_scales"] = torch.full([len(source.blocks), 2], stage.loop.repeat_scale)
        replaced = "blocks." if stage.pool not in ("mean", "max") else ("blocks.", "fold.")
        old = old_stages[source.first[0]].state_dict()
        own |= {name: weight for name, weight in old.items() if not name.startswith(replaced)}
        weights |= {f"trunk.stages.{index}.{name}": weight for name, weight in own.items()}
    return weights


def _mean(weights: list[Tensor]) -> Tensor:
    if len(weights) == 1:
        return weights[0]
    return torch.stack(weights).mean(0, dtype=torch.float32).to(weights[0].dtype)


def _narrowed(
    block: dict[str, Tensor], config: ModelConfig, place: Place, width: Width, merits: Merits
) -> dict[str, Tensor]:
    """Cuts a block's weights, each along the axis that runs over its heads or hidden units."""
    block = dict(block)
    for sublayer, (old, new) in enumerate(zip(width_of(config, place[0]), width, strict=True)):
        for name in block if new != old else ():
            if (axis := _inner_axis(name, sublayer)) is not None:
                kept = merits[place, sublayer].topk(new).indices.sort().values
                by_unit = block[name].unflatten(axis, (old, -1))
                block[name] = by_unit.index_select(axis, kept).flatten(axis, axis + 1)
    return block


def _inner_axis(name: str, sublayer: int) -> int | None:
    """Returns the axis of a block's weight that runs over a sublayer's heads or hidden units."""
    if not name.startswith(f"{SUBLAYERS[sublayer]}.") or name.endswith(
        (".output.bias", ".down.bias")
    ):
        return None
    return int(name.endswith((".output.weight", ".down.weight")))


def widened(model: Encoder) -> Encoder:
    """Returns a narrowed encoder with idle heads and units added, so that all blocks are alike.

    Each gets the widest MLP's units, and heads that fill the model's width. Heads with a bias by
    distance stay as they are, since a standard model has one table of it for all blocks.
    """
    config, weights, stages = model.config, model.state_dict(), []
    widths = [width_of(config, index) for index in range(len(config.stages))]
    for index, (stage, old) in enumerate(zip(config.stages, widths, strict=True)):
        heads, size = stage.attention.shape if isinstance(stage.attention, Heads) else (0, 1)
        is_padded = old.heads and isinstance(stage.attention, Attention | Window)
        heads = max(heads, config.width // size) if is_padded else old.heads
        new = Width(heads, old.hidden and max(one.hidden for one in widths))
        stages.append(with_width(stage, new))
        for name in [name for name in weights if name.startswith(f"trunk.stages.{index}.blocks.")]:
            for sublayer in (at for at in range(2) if new[at] != old[at]):
                if (axis := _inner_axis(name.split(".", 5)[5], sublayer)) is not None:
                    shape = list(weights[name].shape)
                    shape[axis] = shape[axis] // old[sublayer] * (new[sublayer] - old[sublayer])
                    weights[name] = torch.cat([weights[name], weights[name].new_zeros(shape)], axis)
    if tuple(stages) == config.stages:
        return model
    return _frozen(replace(config, stages=tuple(stages)), weights, model.tokenizer_json)


def _upcycled(block: dict[str, Tensor], part: SoftmaxMoE) -> dict[str, Tensor]:
    """Replaces a block's MLP by experts that compute the same function.

    All slices of one copy have the same router weights, so they are chosen together, and share
    their copy's part of the softmax evenly.
    """
    assert part.hidden and part.experts
    prefix = "feed_forward."
    mlp = {name.removeprefix(prefix): w for name, w in block.items() if name.startswith(prefix)}
    width, hidden = mlp["down.weight"].shape
    slices = hidden // part.hidden
    copies, inputs = part.experts // slices, ("gate", "up") if part.gated else ("up",)

    def by_expert(end: str) -> Tensor:
        halves = [mlp[f"{name}.{end}"].unflatten(0, (slices, -1)) for name in inputs]
        return torch.cat([torch.cat(halves, 1)] * copies)

    experts = {
        "router.weight": ROUTER_DEVIATION * torch.randn(copies, width).repeat_interleave(slices, 0),
        "up": by_expert("weight").mT,
        "down": slices * torch.cat([mlp["down.weight"].T.unflatten(0, (slices, -1))] * copies),
    }
    if part.bias:
        experts["up_bias"] = by_expert("bias").flatten()
        experts["down_bias"] = mlp["down.bias"].repeat(part.experts)
    others = {name: w for name, w in block.items() if not name.startswith(prefix)}
    return others | {prefix + name: weight for name, weight in experts.items()}


def refitted(model: Encoder, config: ModelConfig, keep_head: bool) -> Encoder:
    """Returns a new encoder of `config`, which shares each weight of `model` that it can name."""
    fresh = Encoder(config)
    kept = model.state_dict()
    if not keep_head:
        kept = {name: weight for name, weight in kept.items() if not name.startswith("head.")}
    fresh.load_state_dict(kept, strict=False, assign=True)
    fresh.tokenizer_json = model.tokenizer_json
    return fresh


def relaid(
    model: Encoder, plan: Strides, widths: Sequence[Width] = (), merits: Merits | None = None
) -> Encoder:
    """Returns the encoder at new strides and widths: frozen, in eval mode, and sharing tensors."""
    config, sources = relayout(model.config, plan, widths)
    return _frozen(config, relaid_weights(model, config, sources, merits), model.tokenizer_json)


def cut_at(model: Encoder, max_length: int) -> Encoder:
    """Returns the encoder with another limit on its texts' length."""
    config = replace(model.config, encoder=replace(model.encoder_config, max_length=max_length))
    return _frozen(config, model.state_dict(), model.tokenizer_json)


def can_pool_by_attention(config: ModelConfig) -> bool:
    """Tells whether it is an unfolded BERT that reads CLS, whose attention takes no norm first."""
    assert config.encoder
    return config.encoder.reads_first_only and all(
        shape.stride == 1
        and stage.norm.placement == "post"
        and isinstance(part := stage.attention, Attention)
        and part.has_bias
        and part.cached_heads == part.heads
        and not (part.rotary or part.query_key_norm)
        for stage, shape in zip(config.stages, config.shapes, strict=True)
    )


def with_attention_pools(model: Encoder) -> Encoder:
    """Returns the encoder with attention pools, each a copy of the next block's attention."""
    config, weights, stages = model.config, model.state_dict(), list(model.config.stages)
    for index in filter(config.pools, range(len(stages))):
        stages[index] = replace(stages[index], pool="attention")
        block = f"trunk.stages.{config.owner(index)}.blocks.0.attention"
        for name in ("query.weight", "query.bias", "key.weight"):
            weights[f"trunk.stages.{index}.fold.{name}"] = weights[f"{block}.{name}"].clone()
    return _frozen(replace(config, stages=tuple(stages)), weights, model.tokenizer_json)


def _frozen(config: ModelConfig, weights: dict[str, Tensor], tokenizer_json: str | None) -> Encoder:
    with skeleton():
        fresh = Encoder(config)
    fresh.load_state_dict({name: weights[name] for name in fresh.state_dict()}, assign=True)
    fresh.tokenizer_json = tokenizer_json
    return fresh.eval().requires_grad_(False)
