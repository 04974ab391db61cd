"""The default in-context learner and a dense one, with their curricula and their recipes."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from loopfold.config.attention import Attention
from loopfold.config.feed_forward import MLP
from loopfold.config.model import ModelConfig, Prompt
from loopfold.config.parts import AttentionPart, FeedForwardPart, PartCost, Reach
from loopfold.config.presets import learner_config
from loopfold.config.recipe import Recipe
from loopfold.config.records import Between, Record, Size, SizeOrZero, Weight
from loopfold.config.stage import Loop, LoopCount, Norm, StageConfig, parse_layout
from loopfold.errors import require

if TYPE_CHECKING:
    from torch import nn

Pacing = Literal["timed", "measured", "paper", "none"]
Scored = Literal["window", "last"]

WIDTH, HEADS, FREQUENCIES = 32, 4, 8
CELL_INPUTS, POINT_INPUTS = 6, 2  # the numbers that embed a cell, and a point besides the waves
CELL_VALUES = 2  # the channels that a head moves for each cell
POINT_KEYS, POINT_VALUES = 12, 8  # a head's channels for a point's own state
RECIPE = Recipe(
    learning_rate=0.006,  # Held at 0.01 for minutes, the weights grow until the loop diverges.
    weight_decay=0.05,
    betas=(0.9, 0.95),
    clip=0.1,  # so low that steps with many examples, whose gradients are small, count as much
    warmup_steps=30,
    decay_share=0.9,
    final_share=0,
)
POINTS_A_STEP = 1600  # in a step with the most examples
DENSE_DAMPING = 0.3


@dataclass(frozen=True, kw_only=True)
class CellAttention(AttentionPart):
    """Attention between the points of a prompt, which treats all their cells alike."""

    kind: Literal["cell-attention"] = "cell-attention"
    heads: Size = HEADS - 1  # those with a softmax
    linear_heads: SizeOrZero = 1
    cells: Size = 1  # of a point, as its costs are counted

    label = "cells"

    def module_class(self) -> "type[nn.Module]":
        from loopfold.icl.cells import CellAttentionLayer

        return CellAttentionLayer

    def check_model(self, model: ModelConfig) -> None:
        require(model.has_cells, f"{self.kind} is for a learner whose tokens are cells")

    def cost(self, width: int) -> PartCost:
        heads = self.heads + self.linear_heads
        for_cell = heads * (2 + 2 * CELL_VALUES) * (width // 2)
        for_point = heads * (2 * POINT_KEYS + 2 * POINT_VALUES + 1) * width
        activations = self.cells * (2 * width + 12 * heads) + 6 * heads * POINT_KEYS
        return PartCost(for_cell + for_point, self.cells * for_cell + for_point, activations)

    def sequence_macs(self, width: int, reach: Reach) -> float:
        keys, values = self.cells + POINT_KEYS, CELL_VALUES * self.cells + POINT_VALUES
        return self.heads * reach.tokens * (keys + values) + self.linear_heads * 2 * keys * values

    def kept_scores(self, keys: float) -> float:
        return self.heads * keys


@dataclass(frozen=True, kw_only=True)
class CellMLP(FeedForwardPart):
    """A gated MLP for each cell of a point, and one for the point's own state."""

    kind: Literal["cell-mlp"] = "cell-mlp"
    cells: Size = 1  # of a point, as its costs are counted

    def module_class(self) -> "type[nn.Module]":
        from loopfold.icl.cells import CellFeedForward

        return CellFeedForward

    def check_model(self, model: ModelConfig) -> None:
        require(model.has_cells, f"{self.kind} is for a learner whose tokens are cells")

    def resolve(self, width: int) -> Self:
        return replace(self, hidden=self.hidden or width)

    def cost(self, width: int) -> PartCost:
        hidden = self.hidden or width
        for_cell, for_point = 3 * hidden * (width // 2), 6 * width * (hidden + width)
        parameters = for_cell + for_point + 2 * hidden + 4 * width
        activations = self.cells * (4 * hidden + 2 * width) + 10 * width
        return PartCost(parameters, self.cells * for_cell + for_point, activations)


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
    symmetric: bool = False  # whether a dense learner's weights are tied across the coordinates


PAPER_CURRICULUM = CurriculumConfig(curriculum="paper", loss="window", draw_loops=False, settle=0)
CELL_CURRICULUM = CurriculumConfig(curriculum="timed", settle=0)


def cell_learner(
    prompt: Prompt, layout: str, width: int | None = None, heads: int | None = None
) -> ModelConfig:
    """Returns the default learner. Each block ends in a norm, and one of its heads is linear."""
    stage = StageConfig(
        attention=CellAttention(heads=max(1, (heads or HEADS) - 1), cells=prompt.dims),
        feed_forward=CellMLP(cells=prompt.dims),
        norm=Norm(kind="unit", placement="post"),
        normalises_attention=False,
    )
    looped = replace(stage, loop=Loop(inject="add"))
    return ModelConfig(
        layout=layout,
        width=WIDTH if width is None else width,
        prompt=replace(prompt, tokens="cells"),
        stages=tuple(looped if shape.looped else stage for shape in parse_layout(layout)),
        final_norm=None,
        head_bias=True,
    )


def obstacle_to_cells(config: ModelConfig) -> str | None:
    """Returns what a config lacks to run on states of any width, or None if it lacks nothing."""
    if any(shape.stride > 1 for shape in config.shapes):
        return "a layout without folds"
    for stage in config.stages:
        loop, kinds = stage.loop, [part.kind for part in stage.parts]
        if kinds != ["cell-attention", "cell-mlp"] or stage.copy_gate:
            return "cell-attention and a cell-mlp in each block"
        if stage.norm.kind != "unit" or (config.final_norm and config.final_norm.kind != "unit"):
            return "norms of the kind unit"
        if loop.inject == "linear" or loop.positions or loop.gate or loop.part:
            return "a loop without weights of its own"
    return None


def input_cost(prompt: Prompt, width: int) -> PartCost:
    """Returns the cost of embedding a point with its cells."""
    for_cell, for_point = (
        CELL_INPUTS * (width // 2),
        (POINT_INPUTS + 2 * prompt.frequencies) * width,
    )
    return PartCost(for_cell + for_point + width, prompt.dims * for_cell + for_point, 0)


def cell_recipe(prompt: Prompt) -> Recipe:
    """Returns the default recipe, whose steps have about as many points for every task."""
    return replace(RECIPE, batch_size=min(64, max(4, POINTS_A_STEP // prompt.examples)))


def dense_learner(
    prompt: Prompt, layout: str, width: int | None = None, heads: int | None = None
) -> ModelConfig:
    """Returns a causal learner with one token for each point, which takes any layout and part."""
    width = max(64, 6 * prompt.dims + 8) if width is None else width
    attention = Attention(
        heads=HEADS if heads is None else heads,
        head_size=max(16, prompt.dims + 4),
        rotary=0,
        query_key_norm=False,
    )
    feed_forward = MLP(hidden=3 * width // 2, activation="silu", gated=True)
    loop = Loop(inject="add", norm=True, damping=DENSE_DAMPING)
    return learner_config(prompt, layout, width, attention, feed_forward, loop)


def dense_recipe(prompt: Prompt) -> Recipe:
    """Returns the dense learner's recipe. Its gradients are noisy, so its rate is low."""
    rows = min(64, max(16, 704 // prompt.context // 8 * 8))
    return Recipe(learning_rate=0.004, weight_decay=0.05, warmup_steps=30, batch_size=rows)
