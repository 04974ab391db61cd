"""Applies a plan from `config.relayout` to a model's weights, or gives an encoder another head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfold.config.attention import Attention
from loopfold.config.feed_forward import SoftmaxMoE
from loopfold.config.model import ModelConfig
from loopfold.config.relayout import Source, Strides, relayout
from loopfold.models.base import Model
from loopfold.models.encoder import Encoder
from loopfold.nn.module_tools import skeleton

ROUTER_DEVIATION = 0.02


def relaid_weights(
    model: Model, config: ModelConfig, sources: Sequence[Source]
) -> dict[str, Tensor]:
    """Returns the state dict for a plan. A weight that stays as it was is shared with `model`."""
    weights = {k: w for k, w in model.state_dict().items() if not k.startswith("trunk.stages.")}
    old_stages: Any = model.trunk.stages
    for index, (source, stage) in enumerate(zip(sources, config.stages, strict=True)):
        own: dict[str, Tensor] = {}
        for number, places in enumerate(source.blocks if stage.shares is None else ()):
            tied = [old_stages[model.config.owner(n)].blocks[at].state_dict() for n, at in places]
            block = {name: _mean([one[name] for one in tied]) for name in tied[0]}
            if isinstance(stage.feed_forward, SoftmaxMoE) and "feed_forward.up.weight" in block:
                block = _upcycled(block, stage.feed_forward)
            own |= {f"blocks.{number}.{name}": weight for name, weight in block.items()}
        if stage.loop.repeat_scale is not None:
            own["repeat_scales"] = torch.full([len(source.blocks), 2], stage.loop.repeat_scale)
        replaced = "blocks." if stage.pool in ("linear", "attention") else ("blocks.", "fold.")
        old = old_stages[source.first[0]].state_dict()
        own |= {name: weight for name, weight in old.items() if not name.startswith(replaced)}
        weights |= {f"trunk.stages.{index}.{name}": weight for name, weight in own.items()}
    return weights


def _mean(weights: list[Tensor]) -> Tensor:
    return weights[0] if len(weights) == 1 else torch.stack(weights).mean(0)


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


def relaid(model: Encoder, plan: Strides, max_length: int | None = None) -> Encoder:
    """Returns the encoder at new strides: frozen, in eval mode, and sharing `model`'s tensors."""
    config, sources = relayout(model.config, plan)
    if max_length is not None:
        config = replace(config, encoder=replace(model.encoder_config, max_length=max_length))
    return _frozen(config, relaid_weights(model, config, sources), model.tokenizer_json)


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
