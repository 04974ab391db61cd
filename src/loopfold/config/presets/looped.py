"""The looped paper's function classes, models and recipes."""

from dataclasses import replace
from typing import NamedTuple

from loopfold.config.attention import Attention
from loopfold.config.feed_forward import MLP
from loopfold.config.formats import Prompt
from loopfold.config.layout import parse_layout
from loopfold.config.model import ModelConfig
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.stage import Loop, Norm, StageConfig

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
