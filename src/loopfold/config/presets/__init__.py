"""The papers' models and recipes, as their authors had them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig
from loopfold.config.parts import MLP, Attention, Norm, SigmaMoE, StageConfig, SwitchHead
from loopfold.config.presets import funnel
from loopfold.config.presets.looped import paper_preset, paper_training
from loopfold.config.prompt import PAPER_TASKS
from loopfold.config.recipe import Budget, Recipe
from loopfold.errors import LoopfoldError, suggest


class Size(NamedTuple):
    """A MoEUT model's dimensions."""

    depth: int
    group: int
    width: int
    heads: int
    head_size: int
    attention_experts: int
    experts: int
    active: int
    attention_active: int = 2
    expert_hidden: int = 128
    vocab_size: int = 8000


class _DenseSize(NamedTuple):
    depth: int
    heads: int
    head_size: int
    hidden: int


_SIZES = {
    "44m": (Size(16, 2, 412, 4, 82, 8, 155, 12), _DenseSize(16, 10, 41, 2053)),
    "126m": (Size(18, 2, 768, 4, 96, 10, 254, 12), _DenseSize(16, 16, 48, 3072)),
    "244m": (Size(18, 2, 1024, 4, 128, 10, 387, 16), _DenseSize(18, 16, 64, 4110)),
    "319m": (Size(24, 3, 1024, 4, 128, 10, 338, 16), _DenseSize(24, 16, 64, 4110)),
    "728m": (Size(36, 4, 1280, 5, 128, 13, 467, 20), _DenseSize(36, 20, 64, 5120)),
    "1040m": (Size(36, 4, 1536, 6, 128, 12, 565, 24), _DenseSize(36, 24, 64, 6144)),
}


def moeut_config(size: Size, value_router: bool = True) -> ModelConfig:
    if size.depth % size.group:
        raise LoopfoldError(
            f"depth {size.depth} is not a multiple of the {size.group} blocks in the group"
        )
    stage = StageConfig(
        attention=SwitchHead(
            heads=size.heads,
            head_size=size.head_size,
            experts=size.attention_experts,
            active=size.attention_active,
            value_router=value_router,
            rotary=0.5,
            query_key_norm=False,
        ),
        feed_forward=SigmaMoE(experts=size.experts, active=size.active, hidden=size.expert_hidden),
        norm=Norm(kind="layer", placement="peri"),
    )
    return _model(f"{size.group}x{size.depth // size.group}e", size, stage)


def _model(layout: str, size: Size, stage: StageConfig) -> ModelConfig:
    return ModelConfig(
        layout=layout,
        width=size.width,
        vocab_size=size.vocab_size,
        context=1024,
        stages=(stage,),
        final_norm=Norm(kind="layer"),
        head_bias=True,
        init="moeut",
    )


def _moeut(name: str) -> ModelConfig:
    config = moeut_config(_SIZES[name][0])
    return config if name == "44m" else replace(config, init="moeut-unit-experts")


def _dense(name: str) -> ModelConfig:
    size, dense = _SIZES[name]
    stage = StageConfig(
        attention=Attention(
            heads=dense.heads, head_size=dense.head_size, rotary=0.5, query_key_norm=False
        ),
        feed_forward=MLP(hidden=dense.hidden, activation="relu", bias=True),
        norm=Norm(kind="layer", placement="pre"),
    )
    return _model(str(dense.depth), size, stage)


def _sigma_moe(name: str) -> ModelConfig:
    """No sharing, one attention expert, and as many feed-forward experts as match MoEUT's size."""
    size, target = _SIZES[name][0], cost(_moeut(name)).parameters
    size = size._replace(group=size.depth, attention_experts=1, attention_active=1)
    spare = target - cost(moeut_config(size)).parameters
    each = size.depth * size.width * (2 * size.expert_hidden + 1)
    config = moeut_config(size._replace(experts=size.experts + round(spare / each)))
    return replace(config, layout=f"{size.depth}e")


def _language_training(size: str) -> tuple[Recipe, Budget]:
    smallest = size == "44m"
    recipe = Recipe(
        optimizer="adamw",
        learning_rate=2.5e-4,
        weight_decay=0.01,
        betas=(0.9, 0.999),
        batch_size=64,
        clip=0.1 if smallest else 0.25,
        warmup_steps=0 if smallest else 4000,
        decay="cosine",
        decay_share=1.0,
        final_share=0.1,
    )
    return recipe, Budget(steps=100_000)


class _Family(NamedTuple):
    members: Iterable[str]
    model: Callable[[str], ModelConfig]
    training: Callable[[str], tuple[Recipe, Budget]]


_FAMILIES = {
    "moeut": _Family(_SIZES, _moeut, _language_training),
    "dense": _Family(_SIZES, _dense, _language_training),
    "sigma-moe": _Family(_SIZES, _sigma_moe, _language_training),
    "looped": _Family(PAPER_TASKS, partial(paper_preset, looped=True), paper_training),
    "standard": _Family(PAPER_TASKS, partial(paper_preset, looped=False), paper_training),
    "funnel": _Family(
        [*funnel.WIDTHS, *funnel.RELEASED], funnel.funnel_preset, funnel.funnel_training
    ),
}
PRESETS = {
    f"{name}-{member}": (family, member)
    for name, family in _FAMILIES.items()
    for member in family.members
}


def _find(name: str) -> tuple[_Family, str]:
    if notation := funnel.NOTATION.fullmatch(name.lower().removeprefix("funnel-")):
        return _FAMILIES["funnel"], notation[0]
    if name.lower() not in PRESETS:
        raise LoopfoldError(f"unknown preset {name!r}; {suggest(name, PRESETS)}")
    return PRESETS[name.lower()]


def names_preset(text: str) -> bool:
    """Whether it is meant for a preset's name, and not for a layout."""
    return bool(re.match("[a-z]{2}|[bl][0-9]", text, re.IGNORECASE))


def preset(name: str) -> ModelConfig:
    """A paper's model, such as `moeut-44m`, `looped-linear` or `funnel-b4-4-4`."""
    family, member = _find(name)
    return family.model(member)


def preset_training(name: str) -> tuple[Recipe, Budget]:
    family, member = _find(name)
    return family.training(member)
