"""One training step: accumulate gradients over micro-batches, clip them, and move the weights.

It is the same on every device, and reads nothing back, so the host runs ahead of a GPU.
"""

import functools
import logging
import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from loopfold.config.cost import cost
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.schedule import PerRow, loop_counts
from loopfold.errors import require
from loopfold.hardware import Hardware, has_bfloat16, is_out_of_memory, out_of_memory
from loopfold.kernels.gpu.graphs import to_device
from loopfold.nn.extras import Figures
from loopfold.nn.trunk import Trunk, named_arguments
from loopfold.training.distributed.group import lost_ranks, world
from loopfold.training.distributed.parallel import parallel
from loopfold.training.distributed.shards import local
from loopfold.training.fast_path import FastPath, Outcome, StepInputs
from loopfold.training.objective import Loss, Objective
from loopfold.training.optimizers import build_optimizers, step_unless

log = logging.getLogger(__name__)


_planned = functools.lru_cache(256)(cost)


class Meter:
    """Counts training's multiply-adds by a hook, and collects the figures of users' parts.

    A backward pass counts as two forward ones, or as one if the blocks are frozen.
    """

    def __init__(self, trunk: Trunk) -> None:
        self.macs, self.figures = 0, Figures()
        blocks = (w for name, w in trunk.named_parameters() if ".blocks." in name)
        self._passes = 3 if any(weight.requires_grad for weight in blocks) else 2
        self.hook = trunk.register_forward_pre_hook(self._count, with_kwargs=True)

    def _count(self, trunk: Trunk, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            given = named_arguments(arguments, keywords)
            (rows, tokens), loops = given["x"].shape[:2], given.get("loops")
            if isinstance(loops, PerRow):
                by_loops: Mapping[Any, int] = Counter(loops.counts)
            else:
                by_loops = {loop_counts(trunk.config, loops): rows}
            for count, rows in by_loops.items():
                planned = _planned(trunk.config, count or None, length=tokens)
                self.macs += self._passes * rows * tokens * planned.macs_per_token
            if not given.get("trace"):
                return arguments, {"figures": self.figures} | keywords
        return None


STEPS_AHEAD = 3  # The host leads a GPU by at most so many steps, so that its clock stays true.


@dataclass(frozen=True)
class StepResult:
    """The figures of a step that the device has finished."""

    loss: float
    count: int
    grad_norm: float
    learning_rate: float
    macs: int
    figures: dict[str, float]  # of users' parts

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class PendingStep(NamedTuple):
    """A step that the device may still be taking."""

    vector: Tensor  # an `Outcome`
    learning_rate: float
    names: tuple[str, ...] = ()  # of the figures with which the vector ends


def read_results(steps: Sequence[PendingStep]) -> list[StepResult]:
    """Reads the figures of several steps, and waits for the device only once."""
    parts = (
        step.vector.split([4, len(step.vector) - 4 - len(step.names), len(step.names)])
        for step in steps
    )
    values = iter(torch.cat([one for part in parts for one in part[::2]]).tolist())
    results = []
    for step in steps:
        total, count, macs, norm = islice(values, 4)
        figures = {name: next(values) for name in step.names}
        results.append(
            StepResult(total / count, round(count), norm, step.learning_rate, round(macs), figures)
        )
    return results


class Updater:
    """Takes the steps of an objective, and owns its optimisers."""

    def __init__(
        self,
        objective: Objective,
        recipe: Recipe,
        hardware: Hardware,
        micro_batch: int,
        budget: Budget | None = None,
    ) -> None:
        """The `budget` only decides whether compiling is worth its time."""
        supply, processes = objective.distinct_examples, world().size
        require(
            processes == 1 or supply is None or supply >= recipe.batch_size,
            f"the data makes only {supply} rows, and {processes} processes need "
            f"{recipe.batch_size} different ones for a step; give more data, or use fewer "
            "processes and a smaller --batch-size",
        )
        self.objective, self.recipe, self.hardware = objective, recipe, hardware
        self.rows = world().own_indices(recipe.batch_size)
        self.micro_batch = world().broadcast(micro_batch)
        with lost_ranks(), out_of_memory(hardware.device, lambda: 1):
            self.parallel = parallel(objective.to(hardware.device), hardware)
        self.weights = [weight for weight in objective.parameters() if weight.requires_grad]
        muon_dtype = torch.bfloat16 if has_bfloat16(hardware.device) else torch.float32
        self.optimizers = build_optimizers(objective, recipe, muon_dtype)
        self.meter = Meter(objective.trunk)
        self.fast_path = FastPath.choose(objective, recipe, hardware, budget)
        self._prefetched: dict[int, list[Any]] = {}  # by step
        self._in_flight: deque[torch.cuda.Event] = deque()
        self._is_half_moved = False

    @property
    def micro_batch_size(self) -> int:
        return min(self.micro_batch, len(self.rows))

    def step(self, step: int, learning_rate: float) -> PendingStep:
        """Starts a step. If its loss or gradient is not finite, the weights stay as they were."""
        device = self.hardware.device
        # Only the fast path's dry runs set `is_dry` to 1.
        rate, is_dry = to_device(torch.tensor([learning_rate, 0], dtype=torch.float32), device)
        while True:
            try:
                batches = self._prefetched.pop(step, None) or self._batches(step)
                vector = self.fast_path.run(self._run_step, StepInputs(batches, rate, is_dry))
                break
            except RuntimeError as error:
                can_retry = self.micro_batch_size > 1 and not (
                    world().is_distributed or self._is_half_moved
                )
                if not (is_out_of_memory(error) and can_retry):
                    raise
            self._halve_micro_batch()  # after the except block, whose error keeps tensors alive
        if device.type == "cuda":
            self._run_ahead(step + 1)
        return PendingStep(vector, learning_rate, tuple(self.meter.figures))

    def _run_ahead(self, step: int) -> None:
        """Fetches the next batch while the device works, unless a curriculum will change it."""
        self._in_flight.append(torch.cuda.current_stream(self.hardware.device).record_event())
        if not self.objective.status():
            self._prefetched = {step: self._batches(step)}
        if len(self._in_flight) > STEPS_AHEAD:
            self._in_flight.popleft().synchronize()

    def _halve_micro_batch(self) -> None:
        self.micro_batch = (self.micro_batch_size + 1) // 2
        self.objective.zero_grad()
        self.fast_path.forget_graphs()
        log.warning(
            "%s ran out of memory, so the run goes on with --micro-batch %d.",
            self.hardware.device,
            self.micro_batch,
        )

    def _batches(self, step: int) -> list[Any]:
        indices, size = self.rows, self.micro_batch
        parts = (indices[first : first + size] for first in range(0, len(indices), size))
        batches = [self.objective.batch(step, part) for part in parts]
        return tree_map_only(Tensor, partial(to_device, device=self.hardware.device), batches)

    def _run_step(self, inputs: StepInputs) -> Tensor:
        """Runs the device's part of a step, and returns an `Outcome` as one vector."""
        self.meter.macs, self.meter.figures, self._is_half_moved = 0, {}, False
        total, count = self.gradients(inputs.batches)
        grads = [local(weight.grad) for weight in self.weights if weight.grad is not None]
        norms = torch.stack(torch._foreach_norm(grads)).to(total.dtype)
        is_counted = self.hardware.shard or world().is_rank_zero  # copies are counted once
        squares = norms.square().sum() if is_counted else torch.zeros_like(total)
        sums = torch.stack([total, count, torch.full_like(total, self.meter.macs), squares])
        total, count, macs, squares = world().all_reduce_sum(sums)

        # Dividing once, by the whole count, makes the cut into micro-batches immaterial.
        scale = world().size / count
        grad_norm = squares.sqrt() * scale
        if self.recipe.clip:
            scale = scale / (grad_norm / self.recipe.clip).clamp_min(1)
        # The update is skipped in a dry run, and if the loss or the gradient is not finite.
        skipped = torch.where((total + grad_norm).isfinite(), inputs.is_dry, 1)
        torch._foreach_mul_(grads, scale.where(skipped == 0, 0).to(grads[0].dtype))
        self._is_half_moved = True
        for optimizer in self.optimizers:
            step_unless(skipped, optimizer, inputs.rate)
        self._is_half_moved = False
        self.objective.zero_grad()
        figures = [torch.stack(own).to(total).mean()[None] for own in self.meter.figures.values()]
        return Outcome(total, count, macs, grad_norm, torch.cat([norms, *figures])).vector()

    def gradients(self, batches: list[Any]) -> tuple[Tensor, Tensor]:
        """Leaves the ranks' mean gradient in `.grad`, and returns this rank's loss and count."""
        device = self.hardware.device
        precise = torch.float32 if device.type == "mps" else torch.float64
        total = count = torch.zeros((), device=device, dtype=precise)
        for number, batch in enumerate(batches, 1):
            with self.parallel.micro_batch(is_last=number == len(batches)):
                with self.hardware.autocast():
                    with_penalty, loss, units = self.parallel.forward(partial(self._losses, batch))
                with_penalty.backward()
            total, count = total + loss, count + units
        self.objective.adjust_gradients()
        return total, count

    def _losses(self, batch: Any) -> tuple[Tensor, Tensor, Tensor | int]:
        loss = self.objective(batch)
        require(
            isinstance(loss, Loss) and loss.total.ndim == 0,
            "an objective's forward must return Loss(total, count), with a scalar total",
        )
        return loss.total + loss.penalty, loss.total.detach(), loss.count

    def close(self) -> None:
        """Removes the meter's hook from the model."""
        self.meter.hook.remove()

    def state_dict(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"objective": self.objective.checkpointed(self.objective), "optimizers": optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        objective = self.objective
        frozen = {} if objective.stores_frozen else objective.state_dict()
        objective.load_state_dict(frozen | state["objective"] if frozen else state["objective"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
