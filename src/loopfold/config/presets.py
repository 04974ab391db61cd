"""The papers' models and recipes, as their authors had them.

They are MoEUT with its dense and σ-MoE baselines, the in-context learners of Looped Transformers,
and Funnel-Transformer, in that order. `preset` finds one by its name.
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
    """A MoEUT model's dimensions. `depth` counts visits, and `group` the distinct blocks."""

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


MOEUT_SIZES = {
    "44m": (MoeutSize(16, 2, 412, 4, 82, 8, 155, 12), _DenseSize(16, 10, 41, 2053)),
    "126m": (MoeutSize(18, 2, 768, 4, 96, 10, 254, 12), _DenseSize(16, 16, 48, 3072)),
    "244m": (MoeutSize(18, 2, 1024, 4, 128, 10, 387, 16), _DenseSize(18, 16, 64, 4110)),
    "319m": (MoeutSize(24, 3, 1024, 4, 128, 10, 338, 16), _DenseSize(24, 16, 64, 4110)),
    "728m": (MoeutSize(36, 4, 1280, 5, 128, 13, 467, 20), _DenseSize(36, 20, 64, 5120)),
    "1040m": (MoeutSize(36, 4, 1536, 6, 128, 12, 565, 24), _DenseSize(36, 24, 64, 6144)),
}


def moeut_config(size: MoeutSize, value_router: bool = True) -> ModelConfig:
    """Returns the config of a MoEUT of any size."""
    require(
        size.depth % size.group == 0,
        f"depth {size.depth} is not a multiple of the {size.group} blocks in the group",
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
    return _moeut_family_model(f"{size.group}x{size.depth // size.group}e", size, stage)


def _moeut_family_model(layout: str, size: MoeutSize, stage: StageConfig) -> ModelConfig:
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


def _moeut_preset(name: str) -> ModelConfig:
    config = moeut_config(MOEUT_SIZES[name][0])
    return config if name == "44m" else replace(config, init="moeut-unit-experts")


def _dense_preset(name: str) -> ModelConfig:
    size, dense = MOEUT_SIZES[name]
    stage = StageConfig(
        attention=Attention(
            heads=dense.heads, head_size=dense.head_size, rotary=0.5, query_key_norm=False
        ),
        feed_forward=MLP(hidden=dense.hidden, activation="relu", bias=True),
        norm=Norm(kind="layer", placement="pre"),
    )
    return _moeut_family_model(str(dense.depth), size, stage)


def _sigma_moe_preset(name: str) -> ModelConfig:
    """Returns an unshared model with one attention expert, and as many parameters as MoEUT."""
    size, target = MOEUT_SIZES[name][0], cost(_moeut_preset(name)).parameters
    size = size._replace(group=size.depth, attention_experts=1, attention_active=1)
    spare = target - cost(moeut_config(size)).parameters
    each = size.depth * size.width * (2 * size.expert_hidden + 1)
    config = moeut_config(size._replace(experts=size.experts + round(spare / each)))
    return replace(config, layout=f"{size.depth}e")


def _moeut_training(size: str) -> tuple[Recipe, Budget]:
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
    """The sizes that the looped paper gives one class of functions."""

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
    """Returns the paper's sizes for a task. A user's own task gets the linear one's."""
    return PAPER_TASKS.get(name or "", PAPER_TASKS["linear"])


def paper_learner(
    prompt: Prompt, layout: str, width: int | None = None, heads: int | None = None
) -> ModelConfig:
    """Returns the looped paper's in-context learner, which is a GPT-2, in any layout."""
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
    """Returns an in-context learner with these parts in each stage that has no experts.

    Every stage ends in a norm, so the model needs no final one.
    """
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
    """Returns whether the last stage is a loop, so that every pass gives a prediction."""
    return config.shapes[-1].looped and config.stages[-1].loop.order == "abcabc"


def with_last_loop(config: ModelConfig, loops: int, window: int | None) -> ModelConfig:
    """Returns the config with a new count and gradient window in its last stage.

    A last stage without a loop is left alone, and one without injection gets no window.
    """
    (*shapes, shape), (*stages, stage) = config.shapes, config.stages
    window = None if stage.loop.inject == "none" else window
    if not ends_in_loop(config) or (loops, window) == (shape.loops, stage.loop.window):
        return config
    return replace(
        config,
        layout="-".join(map(str, [*shapes, shape._replace(loops=loops)])),
        stages=(*stages, replace(stage, loop=replace(stage.loop, window=window))),
    )


def _looped_preset(task: str, layout: str) -> ModelConfig:
    examples_per_dim, loops, window = PAPER_TASKS[task]
    examples = examples_per_dim * PAPER_DIMS
    prompt = Prompt(dims=PAPER_DIMS, examples=examples, binary=task == TABLES, task=task)
    return with_last_loop(paper_learner(prompt, layout), loops, window)


def _looped_training(task: str) -> tuple[Recipe, Budget]:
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


FUNNEL_WIDTHS = {  # of the paper's layouts; any other is 768
    **dict.fromkeys(["l6", "b3-4-4", "l12", "b4-4-4", "b6-6-6", "b6-3x2-3x2"], 768),
    **dict.fromkeys(["l24", "b8-8-8", "b10-10-10"], 1024),
    **dict.fromkeys(["b8-8", "b5-5-5-5"], 512),
}
RELEASED_FUNNELS = {
    "small": "b4-4-4d2",
    "medium": "b6-3x2-3x2d2",
    "intermediate": "b6-6-6d2",
    "large": "b8-8-8d2",
    "xlarge": "b10-10-10d2",
}
FUNNEL_NOTATION = re.compile(  # the paper's, as in B6-3x2-3x2H768D2 or L12
    r"(?P<blocks>l[0-9]{1,4}|b[0-9]+(x[0-9]+)?(-[0-9]+(x[0-9]+)?){0,10})"
    r"(h(?P<width>[0-9]{1,9}))?(d(?P<decoder>[0-9]{1,4}))?"
)


def funnel_layout(blocks: list[str], decoder: int) -> str:
    """Returns the layout of a Funnel, each of whose `blocks` halves the length again."""
    require(
        len(blocks) > 1 or not decoder,
        "a Funnel with one block is not pooled, so it has no decoder",
    )
    stages = [f"{block}/{2**level}" for level, block in enumerate(blocks)]
    return "-".join([*stages, str(decoder)] if decoder else stages)


def _funnel_preset(name: str) -> ModelConfig:
    match = FUNNEL_NOTATION.fullmatch(RELEASED_FUNNELS.get(name, name))
    assert match
    width = int(match["width"] or FUNNEL_WIDTHS.get(match["blocks"], 768))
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


def _funnel_training(name: str) -> tuple[Recipe, Budget]:
    """Returns the paper's base-scale pretraining, or for a released model its large-scale one."""
    large = name in RELEASED_FUNNELS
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
    """The presets named FAMILY-MEMBER. Both functions take the member."""

    members: Iterable[str]
    model: Callable[[str], ModelConfig]
    training: Callable[[str], tuple[Recipe, Budget]]


_FAMILIES = {
    "moeut": _Family(MOEUT_SIZES, _moeut_preset, _moeut_training),
    "dense": _Family(MOEUT_SIZES, _dense_preset, _moeut_training),
    "sigma-moe": _Family(MOEUT_SIZES, _sigma_moe_preset, _moeut_training),
    "looped": _Family(PAPER_TASKS, partial(_looped_preset, layout="1x1"), _looped_training),
    "standard": _Family(PAPER_TASKS, partial(_looped_preset, layout="12"), _looped_training),
    "funnel": _Family([*FUNNEL_WIDTHS, *RELEASED_FUNNELS], _funnel_preset, _funnel_training),
}
PRESETS = {
    f"{name}-{member}": (family, member)
    for name, family in _FAMILIES.items()
    for member in family.members
}


def _find(name: str) -> tuple[_Family, str]:
    if notation := FUNNEL_NOTATION.fullmatch(name.lower().removeprefix("funnel-")):
        return _FAMILIES["funnel"], notation[0]
    if name.lower() not in PRESETS:
        raise LoopfoldError(f"unknown preset {name!r}; {suggest(name, PRESETS)}")
    return PRESETS[name.lower()]


def names_preset(text: str) -> bool:
    """Returns whether a text is meant as a preset's name, and not as a layout."""
    return bool(re.match("[a-z]{2}|[bl][0-9]", text, re.IGNORECASE))


def preset(name: str) -> ModelConfig:
    """Returns the `ModelConfig` of a paper's model.

    Args:
        name: One of these.
            "moeut-SIZE", or its baselines "dense-SIZE" and "sigma-moe-SIZE", where SIZE is 44m,
            126m, 244m, 319m, 728m or 1040m.
            "looped-TASK", or its baseline "standard-TASK", for a task such as linear.
            "funnel-small" to "funnel-xlarge", or that paper's notation, as in "funnel-b4-4-4".
    """
    family, member = _find(name)
    return family.model(member)


def preset_training(name: str) -> tuple[Recipe, Budget]:
    """Returns the recipe and the budget with which the paper trained a preset."""
    family, member = _find(name)
    return family.training(member)
