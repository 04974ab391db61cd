"""What an in-context learner reads, and the paper's function classes by name."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from loopfold.config.records import Record
from loopfold.errors import require, require_range

MAX_DIMS, MAX_EXAMPLES = 1024, 4096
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


@dataclass(frozen=True, kw_only=True)
class Prompt(Record):
    """Examples (x, y) of one function. Each y is predicted from its x and the examples before."""

    dims: int
    examples: int  # the most that come before a query
    tokens: Literal["packed", "interleaved"] = "packed"
    scale: float = 1.0  # of y, which is divided by it on the way in and multiplied on the way out
    binary: bool = False  # y is 0 or 1, and the head has a logit for each
    task: str | None = None  # what it was trained on

    def check(self) -> None:
        require_range("dims", self.dims, 1, MAX_DIMS)
        require_range("examples", self.examples, 1, MAX_EXAMPLES)
        require(1e-30 < self.scale < 1e30, f"scale must be finite and above 0, not {self.scale}")

    @property
    def context(self) -> int:
        return self.examples + 1 if self.tokens == "packed" else 2 * self.examples + 1

    @property
    def inputs(self) -> int:
        """Numbers in a token."""
        return 3 * self.dims + 2 if self.tokens == "packed" else self.dims

    @property
    def outputs(self) -> int:
        return 2 if self.binary else 1
