"""An encoder's weights under another head, or in another layout."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from loopfold.config.attention import Attention
from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Visit, schedule
from loopfold.encoders.relayout import Strides, own_plan, relayout, units
from loopfold.models.encoder import Encoder
from loopfold.models.relayout import relaid_weights
from loopfold.nn.inspection import skeleton

EARLIER_VISITS = 1


def refitted(model: Encoder, config: ModelConfig, keep_head: bool) -> Encoder:
    """A new model of `config`, which shares those of `model`'s weights whose names it has."""
    fresh = Encoder(config)
    kept = model.state_dict()
    if not keep_head:
        kept = {name: weight for name, weight in kept.items() if not name.startswith("head.")}
    fresh.load_state_dict(kept, strict=False, assign=True)
    fresh.tokenizer_json = model.tokenizer_json
    return fresh


def relaid(model: Encoder, plan: Strides, max_length: int | None = None) -> Encoder:
    """A frozen model in eval mode, with the plan's layout, that shares `model`'s tensors."""
    config, sources = relayout(model.config, plan)
    if max_length is not None:
        config = replace(config, encoder=replace(model.settings, max_length=max_length))
    return _frozen(config, relaid_weights(model, config, sources), model.tokenizer_json)


def can_pool_by_attention(config: ModelConfig) -> bool:
    """Whether it is a flat BERT that reads CLS, whose blocks score a state as it stands."""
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
    """Each pool starts with the attention of the block after it."""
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


def unfreeze_changed(student: Encoder, teacher: Encoder, plan: Strides) -> None:
    """Gives a relaid model its own weights to train, from just before the first change onwards.

    The earlier blocks still match the teacher, so a backward pass through them would be wasted.
    """
    own, all_units = own_plan(teacher.config), units(teacher.config)
    same = next((at for at, stride in enumerate(plan) if stride != own[at]), len(plan))
    visits = [step for step in schedule(student.config) if isinstance(step, Visit)]
    visits = visits[max(0, sum(unit.visits for unit in all_units[:same]) - EARLIER_VISITS) :]
    stages: Any = student.trunk.stages
    parts = [stages[student.config.owner(step.stage)].blocks[step.block] for step in visits]
    parts += [student.head, student.trunk.norm, *(stages[step.stage].fold for step in visits)]
    for weight in {weight for part in parts if part is not None for weight in part.parameters()}:
        weight.data = weight.data.clone()
        weight.requires_grad_(True)
