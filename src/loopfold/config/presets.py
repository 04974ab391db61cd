"""MoEUT's models and recipes, with its dense and σ-MoE baselines.

The looped paper's function classes, models and recipes.

Funnel-Transformer's models and recipes, by the paper's notation: B6-3x2-3x2H768D2, or L12.

The papers' models and recipes, as their authors had them.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from loopfold.config.attention import HEAD_SIZE, Attention, Relative, SwitchHead
from loopfold.config.cost import cost
from loopfold.config.encoder import EncoderConfig
from loopfold.config.feed_forward import MLP, SigmaMoE
from loopfold.config.model import ModelConfig, Prompt
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.stage import Loop, Norm, StageConfig, parse_layout
from loopfold.errors import LoopfoldError, require, suggest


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


PAPER_DIMS, PAPER_POSITIONS = 20, 203
TREES = "decision-tree"
TABLES = "openml"  # the task whose examples are the rows of real tables


class PaperTask(NamedTuple):
    examples_per_dim: int
    loops: int
    window: int


PAPER_TASKS = {
    "linear": PaperTask(2, 30, 15),
    "noisy-linear": PaperTask(2, 30, 15),
    "sparse-linear": PaperTask(2, 20, 10),
    TREES: PaperTask(5, 70, 15),
    "relu-network": PaperTask(5, 12, 5),
    TABLES: PaperTask(2, 30, 15),
}


def paper_task(name: str | None) -> PaperTask:
    """A user's own task takes the linear one's sizes."""
    return PAPER_TASKS.get(name or "", PAPER_TASKS["linear"])


def paper_learner(
    prompt: Prompt, layout: str, width: int | None = None, heads: int | None = None
) -> ModelConfig:
    prompt = replace(prompt, tokens="interleaved", scale=1)
    attention = Attention(
        heads=8 if heads is None else heads, bias=True, rotary=0, query_key_norm=False
    )
    feed_forward = MLP(activation="gelu_tanh", bias=True)
    loop = Loop(inject="add", norm=True, positions=max(PAPER_POSITIONS, prompt.context))
    config = learner_config(
        prompt, layout, 256 if width is None else width, attention, feed_forward, loop
    )
    return replace(config, init="gpt2")


def learner_config(
    prompt: Prompt, layout: str, width: int, attention: Attention, feed_forward: MLP, loop: Loop
) -> ModelConfig:
    """Every stage ends in a norm, so the model needs no other. Expert stages keep their parts."""
    stages = tuple(
        StageConfig(
            attention=None if shape.experts else attention,
            feed_forward=None if shape.experts else feed_forward,
            norm=Norm(kind="layer"),
            loop=loop if shape.looped else replace(loop, inject="none", damping=0),
        )
        for shape in parse_layout(layout)
    )
    return ModelConfig(
        layout=layout, width=width, prompt=prompt, stages=stages, final_norm=None, head_bias=True
    )


def ends_in_loop(config: ModelConfig) -> bool:
    """Whether every pass gives a prediction."""
    return config.shapes[-1].looped and config.stages[-1].loop.order == "abcabc"


def with_last_loop(config: ModelConfig, loops: int, window: int | None) -> ModelConfig:
    """As far as the last stage has a loop to count, and the injection that a window needs."""
    (*shapes, shape), (*stages, stage) = config.shapes, config.stages
    window = None if stage.loop.inject == "none" else window
    if not ends_in_loop(config) or (loops, window) == (shape.loops, stage.loop.window):
        return config
    return replace(
        config,
        layout="-".join(map(str, [*shapes, shape._replace(loops=loops)])),
        stages=(*stages, replace(stage, loop=replace(stage.loop, window=window))),
    )


def paper_prompt(task: str) -> Prompt:
    examples = PAPER_TASKS[task].examples_per_dim * PAPER_DIMS
    return Prompt(dims=PAPER_DIMS, examples=examples, binary=task == TABLES, task=task)


def paper_preset(task: str, looped: bool) -> ModelConfig:
    _, loops, window = PAPER_TASKS[task]
    return with_last_loop(
        paper_learner(paper_prompt(task), "1x1" if looped else "12"), loops, window
    )


def paper_training(task: str) -> tuple[Recipe, Budget]:
    recipe = Recipe(
        optimizer="adamw",
        learning_rate=1e-4,
        weight_decay=0,
        betas=(0.9, 0.999),
        batch_size=40 if task == TABLES else 64,
        clip=0,
        warmup_steps=0,
        decay="constant",
    )
    return recipe, Budget(steps=100_000 if task == TABLES else 500_000)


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


class _Family(NamedTuple):
    members: Iterable[str]
    model: Callable[[str], ModelConfig]
    training: Callable[[str], tuple[Recipe, Budget]]


_FAMILIES = {
    "moeut": _Family(SIZES, moeut_preset, moeut_training),
    "dense": _Family(SIZES, dense_preset, moeut_training),
    "sigma-moe": _Family(SIZES, sigma_moe_preset, moeut_training),
    "looped": _Family(PAPER_TASKS, partial(paper_preset, looped=True), paper_training),
    "standard": _Family(PAPER_TASKS, partial(paper_preset, looped=False), paper_training),
    "funnel": _Family([*WIDTHS, *RELEASED], funnel_preset, funnel_training),
}
PRESETS = {
    f"{name}-{member}": (family, member)
    for name, family in _FAMILIES.items()
    for member in family.members
}


def _find(name: str) -> tuple[_Family, str]:
    if notation := NOTATION.fullmatch(name.lower().removeprefix("funnel-")):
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
