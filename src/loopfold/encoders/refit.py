"""An encoder's weights under another head, or in another layout."""

from dataclasses import replace
from typing import Any

import torch

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Visit, schedule
from loopfold.encoders.relayout import Strides, own_plan, relayout, units
from loopfold.models.encoder import Encoder
from loopfold.models.relaid import relaid_weights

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
    with torch.device("meta"):
        fresh = Encoder(config)
    weights = relaid_weights(model, config, sources)
    fresh.load_state_dict({name: weights[name] for name in fresh.state_dict()}, assign=True)
    fresh.tokenizer_json = model.tokenizer_json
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
