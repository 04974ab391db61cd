"""The table learner's sizes, and the recipe of the one that ships."""

from statistics import NormalDist

from loopfold.config.layout import parse_layout
from loopfold.config.model import ModelConfig
from loopfold.config.parts import MLP, Loop, Neighbours, StageConfig
from loopfold.config.recipe import Recipe
from loopfold.errors import require

LAYOUT, WIDTH, COLUMN_WIDTH, EXAMPLES = "2x4", 64, 64, 1024
RECIPE = Recipe(learning_rate=0.004, weight_decay=0.02, batch_size=4, warmup_steps=50)

BASES = 7  # numbers that stand for a cell
DESCRIPTORS = 2 * BASES + 11  # of a column
FACTS = 4  # about a table
ROW_INPUTS = 7
LEVELS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99)
NORMAL_QUANTILES = tuple(map(NormalDist().inv_cdf, LEVELS))
OUTPUTS = 3 + len(LEVELS)  # log-odds, a mean, a spread, and each quantile's own shift


def table_config(layout: str = LAYOUT, width: int = WIDTH, examples: int = EXAMPLES) -> ModelConfig:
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
