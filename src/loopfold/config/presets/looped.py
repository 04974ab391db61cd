"""In-context learners and their training: the looped paper's, and our own best."""

from dataclasses import dataclass, replace
from typing import Literal

from loopfold.config.layout import MAX_LOOPS, parse_layout
from loopfold.config.model import ModelConfig
from loopfold.config.parts import MLP, Attention, Loop, Norm, StageConfig
from loopfold.config.prompt import PAPER_TASKS, TABLES, TREES, Prompt
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.records import Record
from loopfold.errors import require_range

Pacing = Literal["measured", "paper", "none"]
Scored = Literal["window", "last"]

# Units that tied weights leave to what belongs to no one coordinate, such as y.
SPARE_IN_STREAM, SPARE_IN_HEAD = 8, 2
PAPER_DIMS, PAPER_POSITIONS = 20, 203


@dataclass(frozen=True, kw_only=True)
class CurriculumConfig(Record):
    """What a learner is shown, and how its loop is trained."""

    curriculum: Pacing = "measured"
    curriculum_steps: int = 5000  # between the paper's rises of dimensions and examples
    loop_curriculum: bool = True
    loops: int | None = None  # b, or None for the trainer to choose
    window: int | None = None  # T, likewise
    loss: Scored = "last"
    draw_loops: bool = True
    settle: float = 2.0  # the weight of a penalty on how far the last pass moves the state
    symmetric: bool = True

    def check(self) -> None:
        require_range("curriculum_steps", self.curriculum_steps, 10)
        require_range("loops", self.loops, 1, MAX_LOOPS)
        require_range("window", self.window, 1, MAX_LOOPS)
        require_range("settle", self.settle, 0)


def tuned_learner(
    prompt: Prompt, layout: str, width: int | None = None, heads: int | None = None
) -> ModelConfig:
    """Sized in whole copies of x: six in the stream, and one in each head."""
    width = max(64, 6 * prompt.dims + SPARE_IN_STREAM) if width is None else width
    attention = Attention(
        heads=4 if heads is None else heads,
        head_size=max(16, prompt.dims + 2 * SPARE_IN_HEAD),
        rotary=0,
        query_key_norm=False,
    )
    feed_forward = MLP(hidden=3 * width // 2, activation="silu", gated=True)
    loop = Loop(inject="add", norm=True, damping=0.3)
    return _learner(prompt, layout, width, attention, feed_forward, loop)


def paper_learner(
    prompt: Prompt, layout: str, width: int | None = None, heads: int | None = None
) -> ModelConfig:
    prompt = replace(prompt, tokens="interleaved", scale=1)
    attention = Attention(
        heads=8 if heads is None else heads, bias=True, rotary=0, query_key_norm=False
    )
    feed_forward = MLP(activation="gelu_tanh", bias=True)
    loop = Loop(inject="add", norm=True, positions=max(PAPER_POSITIONS, prompt.context))
    config = _learner(
        prompt, layout, 256 if width is None else width, attention, feed_forward, loop
    )
    return replace(config, init="gpt2")


def _learner(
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


def tuned_recipe(prompt: Prompt, symmetric: bool) -> Recipe:
    """Gradients are noisier on trees, and far noisier with free weights, so the rate is lower."""
    tied_rate = 0.01 if prompt.task == TREES else 0.02
    return Recipe(
        learning_rate=tied_rate if symmetric else 0.004,
        weight_decay=0.05,
        batch_size=min(64, max(16, 704 // prompt.context // 8 * 8)),
        warmup_steps=30,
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


PAPER_CURRICULUM = CurriculumConfig(
    curriculum="paper",
    loss="window",
    draw_loops=False,
    settle=0,
    symmetric=False,
)
