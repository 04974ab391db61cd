"""MoEUT's models and recipes, with its dense and σ-MoE baselines."""

from dataclasses import replace
from typing import NamedTuple

from loopfold.config.attention import Attention, SwitchHead
from loopfold.config.cost import cost
from loopfold.config.feed_forward import MLP, SigmaMoE
from loopfold.config.model import ModelConfig
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.stage import Norm, StageConfig
from loopfold.errors import LoopfoldError


class MoeutSize(NamedTuple):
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


SIZES = {
    "44m": (MoeutSize(16, 2, 412, 4, 82, 8, 155, 12), _DenseSize(16, 10, 41, 2053)),
    "126m": (MoeutSize(18, 2, 768, 4, 96, 10, 254, 12), _DenseSize(16, 16, 48, 3072)),
    "244m": (MoeutSize(18, 2, 1024, 4, 128, 10, 387, 16), _DenseSize(18, 16, 64, 4110)),
    "319m": (MoeutSize(24, 3, 1024, 4, 128, 10, 338, 16), _DenseSize(24, 16, 64, 4110)),
    "728m": (MoeutSize(36, 4, 1280, 5, 128, 13, 467, 20), _DenseSize(36, 20, 64, 5120)),
    "1040m": (MoeutSize(36, 4, 1536, 6, 128, 12, 565, 24), _DenseSize(36, 24, 64, 6144)),
}


def moeut_config(size: MoeutSize, value_router: bool = True) -> ModelConfig:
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


def _model(layout: str, size: MoeutSize, stage: StageConfig) -> ModelConfig:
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


def moeut_preset(name: str) -> ModelConfig:
    config = moeut_config(SIZES[name][0])
    return config if name == "44m" else replace(config, init="moeut-unit-experts")


def dense_preset(name: str) -> ModelConfig:
    size, dense = SIZES[name]
    stage = StageConfig(
        attention=Attention(
            heads=dense.heads, head_size=dense.head_size, rotary=0.5, query_key_norm=False
        ),
        feed_forward=MLP(hidden=dense.hidden, activation="relu", bias=True),
        norm=Norm(kind="layer", placement="pre"),
    )
    return _model(str(dense.depth), size, stage)


def sigma_moe_preset(name: str) -> ModelConfig:
    """No sharing, one attention expert, and as many feed-forward experts as match MoEUT's size."""
    size, target = SIZES[name][0], cost(moeut_preset(name)).parameters
    size = size._replace(group=size.depth, attention_experts=1, attention_active=1)
    spare = target - cost(moeut_config(size)).parameters
    each = size.depth * size.width * (2 * size.expert_hidden + 1)
    config = moeut_config(size._replace(experts=size.experts + round(spare / each)))
    return replace(config, layout=f"{size.depth}e")


def moeut_training(size: str) -> tuple[Recipe, Budget]:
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
