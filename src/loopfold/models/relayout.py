"""A model's weights in another layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loopfold.config.feed_forward import SoftmaxMoE
from loopfold.config.model import ModelConfig
from loopfold.config.relayout import Source
from loopfold.models.base import Model

ROUTER_DEVIATION = 0.02


def relaid_weights(
    model: Model, config: ModelConfig, sources: Sequence[Source]
) -> dict[str, Tensor]:
    """For a model of `config`. Those that stay as they were are shared with `model`."""
    weights = {k: w for k, w in model.state_dict().items() if not k.startswith("trunk.stages.")}
    stages: Any = model.trunk.stages
    for index, (source, stage) in enumerate(zip(sources, config.stages, strict=True)):
        own: dict[str, Tensor] = {}
        for number, places in enumerate(source.blocks if stage.shares is None else ()):
            blocks = [
                stages[model.config.owner(n)].blocks[block].state_dict() for n, block in places
            ]
            block = {name: _mean([one[name] for one in blocks]) for name in blocks[0]}
            if (
                isinstance(part := stage.feed_forward, SoftmaxMoE)
                and "feed_forward.up.weight" in block
            ):
                block = _upcycled(block, part)
            own |= {f"blocks.{number}.{name}": weight for name, weight in block.items()}
        if stage.loop.repeat_scale is not None:
            own["repeat_scales"] = torch.full([len(source.blocks), 2], stage.loop.repeat_scale)
        for name, weight in stages[source.stage].state_dict().items():
            is_kept = stage.pool in ("linear", "attention") or not name.startswith("fold.")
            if is_kept and not name.startswith("blocks."):
                own[name] = weight
        weights |= {f"trunk.stages.{index}.{name}": weight for name, weight in own.items()}
    return weights


def _mean(weights: Sequence[Tensor]) -> Tensor:
    return weights[0] if len(weights) == 1 else torch.stack(list(weights)).mean(0)


def _upcycled(block: dict[str, Tensor], part: SoftmaxMoE) -> dict[str, Tensor]:
    """Experts that compute what the MLP does.

    All slices of one copy have the same router weights, so they are chosen together, and share
    their copy's part of the softmax evenly.
    """
    assert part.hidden and part.experts
    mlp = {
        k.removeprefix("feed_forward."): w
        for k, w in block.items()
        if k.startswith("feed_forward.")
    }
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
    others = {name: w for name, w in block.items() if not name.startswith("feed_forward.")}
    return others | {f"feed_forward.{name}": weight for name, weight in experts.items()}
