"""The table learner's sizes, its attention's config, and the recipe of the one that ships."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING, Literal, cast

from loopfold.config.attention import Heads
from loopfold.config.feed_forward import MLP
from loopfold.config.kinds import KINDS
from loopfold.config.model import ModelConfig
from loopfold.config.parts import PartCost
from loopfold.config.recipe import Recipe
from loopfold.config.records import Share, Size
from loopfold.config.stage import Loop, StageConfig, parse_layout
from loopfold.errors import require

if TYPE_CHECKING:
    from torch import nn

LAYOUT, WIDTH, COLUMN_WIDTH, EXAMPLES = "2x4", 64, 64, 1024
RECIPE = Recipe(learning_rate=0.004, weight_decay=0.02, batch_size=4, warmup_steps=50)

BASES = 7  # numbers that stand for a cell
DESCRIPTORS = 2 * BASES + 11  # of a column
FACTS = 4  # about a table
ROW_INPUTS = 7
LEVELS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99)
NORMAL_QUANTILES = tuple(map(NormalDist().inv_cdf, LEVELS))
OUTPUTS = 3 + len(LEVELS)  # log-odds, a mean, a spread, and each quantile's own shift


@dataclass(frozen=True, kw_only=True)
class Neighbours(Heads):
    """Configures attention between a table's rows, in which a row's cells act as its position."""

    kind: Literal["neighbours"] = "neighbours"
    heads: Size | None = 3  # those with a softmax
    linear_heads: Size = 6
    head_size: Size | None = 8
    rotary: Share = 0.0
    query_key_norm: bool = False

    def check(self) -> None:
        require(
            not (self.rotary or self.query_key_norm or self.dropout),
            "attention between a table's rows takes no rotary, query_key_norm or dropout",
        )

    def module_class(self) -> "type[nn.Module]":
        from loopfold.tabular.learner import NeighbourAttention

        return NeighbourAttention

    def check_model(self, model: ModelConfig) -> None:
        KINDS["table"].check(model)

    def cost(self, width: int) -> PartCost:
        heads, size = self.shape
        values = (heads + self.linear_heads + 1) * size
        weights = width * (2 * heads * size + heads + 2 * values)
        return PartCost(weights, weights, 8 * values)


def input_and_head_cost(config: ModelConfig) -> tuple[PartCost, PartCost]:
    """Returns the costs outside the trunk, less the arithmetic that grows with the columns."""
    width, inner = config.width, config.column_width
    attention = cast(Neighbours, config.stages[0].attention)
    gates = (attention.shape[0] + attention.linear_heads) * (2 * BASES + 1)
    columns = (DESCRIPTORS + FACTS + 3 * inner + 2 + width) * inner + (inner + 1) * gates
    rows, head = (ROW_INPUTS + FACTS) * width, OUTPUTS * width
    return PartCost(columns + rows + width, rows, 0), PartCost(head, head, 3 * OUTPUTS)


def table_config(layout: str = LAYOUT, width: int = WIDTH, examples: int = EXAMPLES) -> ModelConfig:
    """Returns the config of a table learner that reads up to `examples` known rows."""
    shapes = parse_layout(layout)
    require(
        not any(shape.experts or shape.stride > 1 for shape in shapes),
        f"a table learner takes no experts and no folds; write {layout!r} without e and /",
    )
    stages = tuple(
        StageConfig(
            attention=Neighbours(),
            feed_forward=MLP(hidden=2 * width, activation="silu", gated=True),
            # With drawn counts and a norm after each pass, it runs at other counts too.
            loop=Loop(inject="add", min_loops=max(1, shape.loops // 2), norm=True)
            if shape.looped
            else Loop(inject="add"),
        )
        for shape in shapes
    )
    return ModelConfig(
        layout=layout, width=width, column_width=COLUMN_WIDTH, context=examples, stages=stages
    )
