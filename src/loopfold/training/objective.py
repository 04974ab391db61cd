"""The `Objective` that the training loop is given, and the loss that it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.recipe import Recipe
from loopfold.config.schedule import Loops, draw_loops
from loopfold.data.text.windows import mix, permute
from loopfold.errors import require
from loopfold.nn.halting import Halting, Odds, expected_loss
from loopfold.nn.module_tools import evaluating
from loopfold.nn.sequence import sequence_info
from loopfold.nn.trunk import Trunk, trunk_of

T = TypeVar("T")


@dataclass(frozen=True)
class Loss:
    """The loss of a micro-batch: its sum `total`, and the `count` of things that it sums over.

    A step divides by the count of its whole batch. `penalty` is a further sum that is trained on
    but not reported, such as the experts' balancing loss times `count`.
    """

    total: Tensor  # summed over the micro-batch
    count: Tensor | int  # what `total` is a sum over, such as tokens
    penalty: Tensor | float = (
        0.0  # trained on but not reported, such as a balancing loss; a sum too
    )


class Objective(nn.Module, ABC):
    """A model together with its data and its loss, which is what `fit` trains.

    A subclass implements `batch`, `forward` and `validate`. It owns every module that it trains or
    reads, and its `state_dict` goes into the checkpoints.
    """

    metric = "loss"  # the key in `validate`'s result that decides the best model; lower is better
    shown_scores: tuple[str, ...] = ()  # further keys of that result, which the progress shows
    unit = "tokens"  # what its losses count
    # Whether every micro-batch is one call of the model. If not, FSDP gathers the whole model at
    # once, since the ranks might make different numbers of calls.
    is_regular = True
    # How many shapes its batches come in. A step can be recorded for each of a few.
    shapes: Literal["one", "few", "many"] = "one"
    compiled_methods: tuple[str, ...] = ()  # that are compiled whenever the blocks are
    levels_compare = False  # whether scores from different levels of its curriculum can be ranked
    publishes_best = True  # whether the run's folder gets the best model, or only its checkpoints
    stores_frozen = True  # whether checkpoints hold frozen weights too, which a new start restores
    sweeps_loops = True  # whether the report scores it at other loop counts
    distinct_examples: int | None = None  # how many it can train on; None if they never run out

    def __init__(
        self, model: nn.Module, batch_size: int = Recipe.batch_size, seed: int = 0
    ) -> None:
        """Takes the `model` that is saved, which is any module that holds a `Trunk`.

        `batch_size` counts over all processes. `fit` replaces it, and `seed`, by any that it is
        given.
        """
        super().__init__()
        self.model, self.batch_size, self.seed = model, batch_size, seed

    @property
    def trunk(self) -> Trunk:
        return trunk_of(self.model)

    def loops_at(self, step: int) -> tuple[int, ...]:
        """Returns the loop count of each looped stage at a step, drawn where the config says so."""
        return draw_loops(self.trunk.config, mix(self.seed, step))

    def example_numbers(self, step: int, indices: range) -> range:
        """Returns the numbers of a batch's examples, counted from the start of the run."""
        return range(step * self.batch_size + indices.start, step * self.batch_size + indices.stop)

    def shuffled(self, step: int, indices: range, count: int) -> list[int]:
        """Returns a batch's indices among `count` examples, shuffled anew for each epoch."""
        turns = (divmod(number, count) for number in self.example_numbers(step, indices))
        return [permute(turn, count, mix(self.seed, epoch)) for epoch, turn in turns]

    def with_full_params(self, work: Callable[[], T]) -> T:
        """Runs `work`, which reads the model outside a step.

        Under torchrun, `distributed.parallel` replaces this method by one that gathers the weights
        first.
        """
        return work()

    def held_out_scores(self, micro_batch: int) -> dict[str, float]:
        """Calls `validate` in eval mode, and checks what it returns."""
        with evaluating(self):
            scores = self.validate(micro_batch)
        require(
            isinstance(scores, dict) and self.metric in scores,
            f"{type(self).__name__}.validate must return a dict with its metric, {self.metric!r}",
        )
        return {name: float(value) for name, value in scores.items()}

    def checkpointed(self, module: nn.Module) -> dict[str, Any]:
        """Returns the state dict of itself or of a part of it, as far as checkpoints hold it."""
        state = module.state_dict()
        for name, weight in () if self.stores_frozen else module.named_parameters():
            if not weight.requires_grad:
                del state[name]
        return state

    def adjust_gradients(self) -> None:
        """May change the gradients, once they are complete in each step. They may be sharded."""

    def lr_multipliers(self) -> dict[Tensor, float]:
        """Returns a factor on the learning rate, for each weight whose factor is not 1."""
        return {}

    def prepare(self, step: int, progress: float) -> None:
        """Advances a curriculum before each step. `progress` is the share of the budget spent."""

    def status(self) -> dict[str, int]:
        """Returns a curriculum's level, for the progress bar and the log.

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
        """Returns plain data for the report's plots, by the time `end` of `time.monotonic`."""
        return {}

    @abstractmethod
    def batch(self, step: int, indices: range) -> Any:
        """Returns the examples with these `indices` in a step's batch, made on the host.

        They must not depend on the batch's other examples. Tensors within tuples, lists and dicts
        are moved to the device.
        """

    @abstractmethod
    def forward(self, batch: Any) -> Loss:
        """Returns the `Loss` of a batch. It must read no tensor's value, for a GPU's sake."""

    @abstractmethod
    def validate(self, micro_batch: int) -> dict[str, float]:
        """Returns held-out scores, `metric` among them. It runs in eval mode and `no_grad`."""


def loss_of_passes(
    model: Any,
    embedded: Tensor,
    mask: Tensor | None,
    loops: Loops,
    targets: Tensor,
    places: Tensor | slice = slice(None),
    to_read: Callable[[Tensor], Tensor] = lambda hidden: hidden,
    document_start: Tensor | None = None,
) -> Loss:
    """Returns the cross-entropy of every pass: their mean, or weighted by a gate's exit chances.

    `targets` are those of the `places` among all the batch's tokens, and `to_read` maps the trunk's
    output to the head's input. Any padding must come last, and a negative target does not count.
    """
    trunk, last, count = model.trunk, len(model.config.stages) - 1, (targets >= 0).sum()
    stage, gate = trunk.stages[last], model.config.stages[last].loop.gate
    rule = _Passes(stage.odds if gate and gate.weighs_losses else None)
    info = None if document_start is None else sequence_info(embedded, mask, None, document_start)
    aux_loss = trunk(embedded, mask, loops=loops, info=info, halting={last: rule}).aux_loss
    logits = (model.head(to_read(trunk.norm(state)).flatten(0, 1)[places]) for state in rule.states)
    losses = torch.stack([F.cross_entropy(one, targets, reduction="none") for one in logits])
    if not rule.odds:
        return Loss(losses.mean(0).sum(), count, aux_loss * count)
    odds = torch.stack([one.flatten()[places] for one in rule.odds])
    expected, entropy = expected_loss(odds, losses, targets >= 0)
    return Loss(expected, count, aux_loss * count - gate.entropy * entropy)


class _Passes(Halting):
    """Keeps the state after each pass, and any gate's odds of stopping there. It stops nothing."""

    def __init__(self, gate: Odds | None) -> None:
        self.gate = gate
        self.states: list[Tensor] = []
        self.odds: list[Tensor] = []

    def stops(self, passes: int, before: Tensor, after: Tensor) -> bool:
        self.states.append(after)
        self.odds += [self.gate(before, after, passes - 1)] if self.gate else []
        return False
