"""Funnel-Transformer's models and recipes, by the paper's notation: B6-3x2-3x2H768D2, or L12."""

import re

from loopfold.config.attention import HEAD_SIZE, Relative
from loopfold.config.encoder import EncoderConfig
from loopfold.config.feed_forward import MLP
from loopfold.config.model import ModelConfig
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.stage import Loop, Norm, StageConfig
from loopfold.errors import require

WIDTHS = {  # of the paper's layouts; any other is 768
    **dict.fromkeys(["l6", "b3-4-4", "l12", "b4-4-4", "b6-6-6", "b6-3x2-3x2"], 768),
    **dict.fromkeys(["l24", "b8-8-8", "b10-10-10"], 1024),
    **dict.fromkeys(["b8-8", "b5-5-5-5"], 512),
}
RELEASED = {
    "small": "b4-4-4d2",
    "medium": "b6-3x2-3x2d2",
    "intermediate": "b6-6-6d2",
    "large": "b8-8-8d2",
    "xlarge": "b10-10-10d2",
}
NOTATION = re.compile(
    r"(?P<blocks>l[0-9]{1,4}|b[0-9]+(x[0-9]+)?(-[0-9]+(x[0-9]+)?){0,10})"
    r"(h(?P<width>[0-9]{1,9}))?(d(?P<decoder>[0-9]{1,4}))?"
)


def funnel_layout(blocks: list[str], decoder: int) -> str:
    require(
        len(blocks) > 1 or not decoder,
        "a Funnel with one block is not pooled, so it has no decoder",
    )
    stages = [f"{block}/{2**level}" for level, block in enumerate(blocks)]
    return "-".join([*stages, str(decoder)] if decoder else stages)


def funnel_preset(name: str) -> ModelConfig:
    match = NOTATION.fullmatch(RELEASED.get(name, name))
    assert match
    width = int(match["width"] or WIDTHS.get(match["blocks"], 768))
    norm = Norm(kind="layer", placement="post", eps=1e-9)
    stage = StageConfig(
        attention=Relative(head_size=min(HEAD_SIZE, width), dropout=0.1, sinusoid_dropout=0.1),
        feed_forward=MLP(activation="gelu_tanh", bias=True),
        norm=norm,
        loop=Loop(order="aabbcc"),
        dropout=0.1,
    )
    return ModelConfig(
        layout=funnel_layout(match["blocks"][1:].split("-"), int(match["decoder"] or 0)),
        width=width,
        vocab_size=30_522,
        context=512,
        stages=(stage,),
        final_norm=None,
        embed_scale=1.0,
        init="bert",
        encoder=EncoderConfig(embed_norm=norm, embed_dropout=0.1),
    )


def funnel_training(name: str) -> tuple[Recipe, Budget]:
    """Pretraining at the base scale, or for the released models at the large one."""
    large = name in RELEASED
    steps, warmup = (500_000, 30_000) if large else (1_000_000, 10_000)
    recipe = Recipe(
        optimizer="adamw",
        learning_rate=2e-4 if large else 8e-5 if name.startswith("b10-10-10") else 1e-4,
        weight_decay=0.01,
        epsilon=1e-6,
        batch_size=8192 if large else 256,
        warmup_steps=warmup,
        decay_share=1 - warmup / steps,
        final_share=0.0,
    )
    return recipe, Budget(steps=steps)
