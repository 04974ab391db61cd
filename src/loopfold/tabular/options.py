"""The options of the commands for tables."""

from typing import Annotated, Literal

from loopfold.config.options import (
    ENCODING,
    OR_MODEL,
    OR_ROWS,
    OUT,
    QUIET,
    File,
    MaybeFile,
    MaybeModel,
    MaybePath,
    PluginOptions,
    argument,
    option,
)
from loopfold.config.overrides import SetOptions
from loopfold.config.records import Between, Many
from loopfold.config.stage import LoopCount
from loopfold.data.tables.writing import STANDARD_OUTPUT
from loopfold.errors import require
from loopfold.tabular.config import EXAMPLES, LAYOUT, RECIPE, WIDTH
from loopfold.training.options import RunOptions

PERMUTATIONS, MAX_PERMUTATIONS = 4, 1024


class TrainTable(SetOptions, RunOptions):
    """Pretrain a table learner on synthetic tables."""

    usual_precision = "float32"
    defaults = vars(RECIPE) | {"batch_size": f"{RECIPE.batch_size} bundles of tables"}

    layout: str = option("The stages, without experts or folds.", LAYOUT)
    width: int = option("The width of the residual stream.", WIDTH)
    examples: Annotated[int, Between(2, 8192)] = option("The most known rows in a table.", EXAMPLES)


class Table(PluginOptions, kw_only=False):
    """Predict a column of a table, or say how well it can be predicted. Nothing is trained."""

    unlabelled = ("new",)

    file: File = argument(
        "A CSV, TSV, workbook, JSON or Parquet file with the rows to learn from.", in_python=OR_ROWS
    )
    new: MaybeFile = argument(
        "Rows to predict. Without it, those with no target; if there are none, it cross-validates.",
        default=None,
    )
    target: str | int = option(
        "The column to predict, by its name or its number from 1. Required.", ""
    )
    task: Literal["classify", "regress"] | None = option(
        "Whether to predict classes or numbers.", unset="inferred"
    )
    ignore: Many[str | int] = option("Columns to leave out.", ())
    keep: Many[str | int] = option("Columns to use although they look like identifiers.", ())
    categories: Many[str | int] = option("Columns of numbers or dates to read as categories.", ())
    decimal: Literal["point", "comma"] | None = option("The decimal mark.", unset="inferred")
    dates: Literal["day-first", "month-first"] | None = option(
        "How to read 01/02/2024.", unset="inferred"
    )
    out: MaybePath = option(OUT, unset=STANDARD_OUTPUT)
    model: MaybeModel = option(
        "A folder from train table.", in_python=OR_MODEL, unset="the learner in the package"
    )
    loops: LoopCount | None = option("The loop count. Fewer passes are faster.", unset="as written")
    permutations: Annotated[int, Between(1, MAX_PERMUTATIONS)] = option(
        "Runs to average, each with other examples for a row.", PERMUTATIONS
    )
    seed: Annotated[int, Between(0, 2**32 - 1)] = option("The seed of the runs and the splits.", 0)
    quiet: bool = option(QUIET, False)
    encoding: str | None = option(ENCODING, unset="detected")
    sheet: str | None = option("The sheet of a workbook.", unset="the first")
    header: bool | None = option("Whether the files name their columns.", unset="inferred")
    probabilities: bool = option("Add every class's probability.", False)
    score: bool = option("Cross-validate on the rows with a target, though others lack one.", False)
    weights: str | int | None = option("The column of how much each row counts.", unset="all alike")

    def check(self) -> None:
        predicts = self.new or self.probabilities or self.out not in (None, STANDARD_OUTPUT)
        require(
            not (self.score and predicts),
            "--score predicts no rows, so it takes no second file, --out or --probabilities",
        )
