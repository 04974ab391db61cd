"""The default in-context learner, with its curriculum and its recipe."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from loopfold.config.attention import Attention
from loopfold.config.feed_forward import MLP
from loopfold.config.model import ModelConfig, Prompt
from loopfold.config.presets import TREES, learner_config
from loopfold.config.recipe import Recipe
from loopfold.config.records import Between, Record, Weight
from loopfold.config.stage import Loop, LoopCount

Pacing = Literal["measured", "paper", "none"]
Scored = Literal["window", "last"]

HEADS, DAMPING = 4, 0.3
RECIPE = Recipe(weight_decay=0.05, warmup_steps=30)
# With tied weights, these units are kept for values that are no coordinate of x, such as y.
SPARE_IN_STREAM, SPARE_IN_HEAD = 8, 2


@dataclass(frozen=True, kw_only=True)
class CurriculumConfig(Record):
    """What a learner is shown, and how its loop is trained."""

    curriculum: Pacing = "measured"
    curriculum_steps: Annotated[int, Between(10)] = 5000  # between the paper's rises
    loop_curriculum: bool = True
    loops: LoopCount | None = None  # b, or None for the trainer to choose
    window: LoopCount | None = None  # T, likewise
    loss: Scored = "last"
    draw_loops: bool = True
    settle: Weight = 2.0  # the weight of a penalty on how far the last pass moves the state
    symmetric: bool = True


PAPER_CURRICULUM = CurriculumConfig(
    curriculum="paper", loss="window", draw_loops=False, settle=0, symmetric=False
)


def tuned_learner(
    prompt: Prompt, layout: str, width: int | None = None, heads: int | None = None
) -> ModelConfig:
    """Sized in whole copies of x: six in the stream, and one in each head."""
    width = max(64, 6 * prompt.dims + SPARE_IN_STREAM) if width is None else width
    attention = Attention(
        heads=HEADS if heads is None else heads,
        head_size=max(16, prompt.dims + 2 * SPARE_IN_HEAD),
        rotary=0,
        query_key_norm=False,
    )
    feed_forward = MLP(hidden=3 * width // 2, activation="silu", gated=True)
    loop = Loop(inject="add", norm=True, damping=DAMPING)
    return learner_config(prompt, layout, width, attention, feed_forward, loop)


def tuned_recipe(prompt: Prompt, symmetric: bool) -> Recipe:
    """Returns the default recipe. Gradients are far noisier on trees, and with free weights."""
    rows = min(64, max(16, 704 // prompt.context // 8 * 8))
    if prompt.task == TREES:
        return replace(RECIPE, learning_rate=0.004, batch_size=max(32, rows))
    return replace(RECIPE, learning_rate=0.02 if symmetric else 0.004, batch_size=rows)
