"""What the loop asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from loopfold.config.recipe import Recipe
from loopfold.config.schedule import draw_loops
from loopfold.data.text.windows import mix, permute
from loopfold.errors import require
from loopfold.nn.decoding.causal import evaluating
from loopfold.nn.trunk import Trunk, trunk_of

T = TypeVar("T")


@dataclass(frozen=True)
class Loss:
    total: Tensor  # summed over the micro-batch
    count: Tensor | int  # what `total` is a sum over, such as tokens
    penalty: Tensor | float = (
        0.0  # trained on but not reported, such as a balancing loss; a sum too
    )


class Objective(nn.Module, ABC):
    """Owns every module that it trains or consults. Its `state_dict` is checkpointed."""

    metric = "loss"  # the key in `validate`'s result that decides the best model; lower is better
    unit = "tokens"  # what its losses count
    # Whether every micro-batch is one call of the model. If not, FSDP gathers the whole model at
    # once, since the ranks might make different numbers of calls.
    is_regular = True
    # How many shapes its batches come in. A step can be recorded for each of a few.
    shapes: Literal["one", "few", "many"] = "one"
    compiled_methods: tuple[str, ...] = ()  # that are compiled whenever the blocks are
    sweeps_loops = True  # whether the report scores it at other loop counts
    distinct_examples: int | None = None  # that it can train on, unless they never run out

    def __init__(
        self, model: nn.Module, batch_size: int = Recipe.batch_size, seed: int = 0
    ) -> None:
        """`model` holds a trunk, and is what is saved. `batch_size` is over all ranks.

        `fit` replaces the batch size and the seed by any that it is given.
        """
        super().__init__()
        self.model, self.batch_size, self.seed = model, batch_size, seed

    @property
    def trunk(self) -> Trunk:
        return trunk_of(self.model)

    def loops_at(self, step: int) -> tuple[int, ...]:
        return draw_loops(self.trunk.config, mix(self.seed, step))

    def example_numbers(self, step: int, indices: range) -> range:
        """Counted from the start of the run."""
        return range(step * self.batch_size + indices.start, step * self.batch_size + indices.stop)

    def shuffled(self, step: int, indices: range, count: int) -> list[int]:
        """Places among `count` examples, in a new random order for each epoch."""
        turns = (divmod(number, count) for number in self.example_numbers(step, indices))
        return [permute(turn, count, mix(self.seed, epoch)) for epoch, turn in turns]

    def consult(self, work: Callable[[], T]) -> T:
        """Runs code that reads the model outside `forward`. FSDP replaces it, to gather weights."""
        return work()

    def held_out_scores(self, micro_batch: int) -> dict[str, float]:
        with evaluating(self):
            scores = self.validate(micro_batch)
        require(
            isinstance(scores, dict) and self.metric in scores,
            f"{type(self).__name__}.validate must return a dict with its metric, {self.metric!r}",
        )
        return {name: float(value) for name, value in scores.items()}

    def adjust_gradients(self) -> None:
        """Called once a step, when they are complete. They may be sharded."""

    def rate_shares(self) -> dict[Tensor, float]:
        """The share of the learning rate, for the weights that do not get all of it."""
        return {}

    def prepare(self, step: int, progress: float) -> None:
        """Called before each step, with the share of the budget spent, to advance a curriculum."""

    def status(self) -> dict[str, int]:
        """Where a curriculum stands, for the progress bar and the log.

        A model from another level is never kept as the best, since its scores may not compare.
        """
        return {}

    def ranking_score(self, scores: dict[str, float]) -> float:
        """Returns the number by which the best validation is chosen. Lower is better."""
        return scores[self.metric]

    def samples(self) -> list[tuple[str, str]]:
        """Returns made-up inputs, each with the model's output. A report shows them to anyone."""
        return []

    def figures(self, end: float) -> dict[str, Any]:
        """Plain data for the report. It should be done by `end`, in `time.monotonic`."""
        return {}

    @abstractmethod
    def batch(self, step: int, indices: range) -> Any:
        """Some examples of a step's batch, made on the host. They must not depend on the others.

        The tensors in its tuples, lists and dicts are moved to the device.
        """

    @abstractmethod
    def forward(self, batch: Any) -> Loss:
        """It must read no value of a tensor, since that would make the host wait."""

    @abstractmethod
    def validate(self, micro_batch: int) -> dict[str, float]:
        """Scores held-out data. It is called in eval mode, without gradients."""
