"""Compiles a training step, replays it as a CUDA graph, or both, and checks it before trusting it.

Checks, warm-ups and recordings are dry runs: whole steps whose update is skipped.
"""

import gc
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from loopfold.config.cost import cost
from loopfold.config.recipe import Budget, Recipe
from loopfold.errors import LoopfoldError, first_line
from loopfold.hardware import Hardware, is_out_of_memory
from loopfold.kernels.gpu.experts import uses_triton
from loopfold.kernels.gpu.graphs import Graph, side_stream
from loopfold.nn.attention.softmax import HeadedAttention, angles_of
from loopfold.nn.block import Block
from loopfold.nn.sequence import BlockContext
from loopfold.training.distributed.group import world
from loopfold.training.objective import Objective

log = logging.getLogger(__name__)


MOST_GRAPHS = 64  # all kinds of block, at all strides, count as one function


class Compiled:
    """Applies `torch.compile` from outside, to each block and to the methods an objective names.

    A block is compiled once however often it is visited, and blocks of one shape share their code.
    """

    def __init__(self, objective: Objective) -> None:
        settings = torch._dynamo.config
        settings.recompile_limit = max(settings.recompile_limit, MOST_GRAPHS)
        # Never automatic: a recomputed visit must run the graph that its first run did.
        self._dynamic = objective.shapes != "one"
        # Only `forward` is replaced, so that FSDP's hooks stay outside.
        self._methods: dict[tuple[nn.Module, str], Callable[..., Any]] = {
            (block, "forward"): self._block(block)
            for block in objective.modules()
            if isinstance(block, Block)
        }
        for name in objective.compiled_methods:
            self._methods[objective, name] = self._compile(getattr(objective, name))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Uses the compiled methods within one step. Outside, each new shape would be compiled."""
        for (module, name), method in self._methods.items():
            setattr(module, name, method)
        try:
            yield
        finally:
            for module, name in self._methods:
                delattr(module, name)

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # With torch's own random numbers, dropout picks what it picks in the eager step.
        return torch.compile(function, dynamic=self._dynamic, options={"fallback_random": True})

    def _block(self, block: Block) -> Callable[..., Any]:
        compiled = self._compile(block.forward)

        def forward(x: Tensor, scope: BlockContext, context: Tensor | None = None) -> Any:
            if isinstance(block.attention, HeadedAttention):
                # Compiled code would work out the sines again for every row and head.
                for frame in (scope.queries, scope.keys):
                    angles_of(frame, block.attention.config, torch.float32)
            return compiled(x, scope, context)

        return forward


CHECKED_STEPS = 3  # output projections start at zero, so the first tries few of the gradients
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.01, 0.1  # rounding also changes some choices of experts
COMPILE_FROM_SECONDS = {"one": 120, "few": 600}  # of budget; free shapes are slower to compile
MOST_RECORDINGS = 128


class StepInputs(NamedTuple):
    """The tensors that a step reads, which a CUDA graph copies into its own."""

    batches: list[Any]  # one for each micro-batch
    rate: Tensor
    is_dry: Tensor  # 1 in a dry run, which leaves the weights as they are; else 0


class Outcome(NamedTuple):
    """The parts of the vector that a step returns. The first four are those of all processes."""

    total_loss: Tensor
    units: Tensor  # what the loss is a sum over
    macs: Tensor
    grad_norm: Tensor
    norms: Tensor  # of each weight's gradient, and after them any figures of users' parts

    @classmethod
    def of(cls, vector: Tensor) -> "Outcome":
        return cls._make([*vector[:4], vector[4:]])

    def vector(self) -> Tensor:
        return torch.cat([torch.stack(self[:4]), self.norms])


Step = Callable[[StepInputs], Tensor]


class FastPath:
    """Runs steps in the fastest way that gives the eager step's loss and gradients."""

    def __init__(self, objective: Objective, device: torch.device, compiles: bool, replays: bool):
        self.objective, self.device, self.replays = objective, device, replays
        self.compiled = Compiled(objective) if compiles else None
        self.graphs: dict[Hashable, Graph] = {}
        self.checked = 0
        self.seconds = 0.0  # spent on dry runs

    @classmethod
    def choose(
        cls, objective: Objective, recipe: Recipe, hardware: Hardware, budget: Budget | None
    ) -> "FastPath":
        """Returns the path that suits the device, and whose compiling the budget repays."""
        device, compiles = hardware.device, hardware.compile
        suits = device.type == "cuda" and compiles is not False and objective.shapes != "many"
        has_triton = suits and uses_triton(device, hardware.dtype)
        if compiles is None:
            seconds = _seconds(objective, recipe, hardware, budget) if budget else 0
            compiles = has_triton and seconds >= COMPILE_FROM_SECONDS[objective.shapes]
        # The portable experts wait for the device, and collectives are not recorded.
        has_experts = any(shape.experts for shape in objective.trunk.config.shapes)
        replays = suits and not world().is_distributed and (has_triton or not has_experts)
        return cls(objective, device, compiles, replays)

    @property
    def name(self) -> str:
        if self.compiled and self.replays:
            return "compiled and replayed as a CUDA graph"
        if self.replays:
            return "replayed as a CUDA graph"
        return "compiled" if self.compiled else "eager"

    def run(self, step: Step, inputs: StepInputs) -> Tensor:
        """Takes a step, after any dry runs that it needs, and returns its `Outcome` vector."""
        if self.compiled or self.replays:
            is_new = self.replays and self._signature(inputs) not in self.graphs
            if is_new or self.checked < CHECKED_STEPS:
                self._prepare(step, inputs)
        return self._run(step, inputs)

    def forget_graphs(self) -> None:
        self.graphs.clear()

    def _run(self, step: Step, inputs: StepInputs) -> Tensor:
        if self.replays:
            return self.graphs[self._signature(inputs)](_tensors(inputs))
        return self._launch(step, inputs)

    def _launch(self, step: Step, inputs: StepInputs) -> Tensor:
        with self.compiled.in_place() if self.compiled else nullcontext():
            return step(inputs)

    def _signature(self, inputs: StepInputs) -> Hashable:
        """Returns all that a recording holds fixed: shapes, loop counts and curriculum level."""
        fixed = (leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(inputs))
        return *fixed, *self.objective.status().values()

    def _prepare(self, step: Step, inputs: StepInputs) -> None:
        dry = inputs._replace(is_dry=torch.ones_like(inputs.is_dry))
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # earlier steps count towards the budget
        began, name, is_checked = time.monotonic(), self.name, self.checked < CHECKED_STEPS
        expected = self._with_forked_rng(lambda: step(dry)) if is_checked else None
        try:
            if self.replays and self._signature(dry) not in self.graphs:
                self._record(step, dry)
            fault = None
            if expected is not None:
                fault = _difference(self._with_forked_rng(lambda: self._run(step, dry)), expected)
        except Exception as error:  # a compiler can raise anything
            if is_out_of_memory(error):
                raise
            fault = first_line(error)
            if world().is_distributed:  # the others may be in the middle of an exchange
                raise LoopfoldError(f"compiling failed ({fault}); add --no-compile") from None
        self.objective.zero_grad()
        self.checked += is_checked
        self.seconds += time.monotonic() - began
        if fault := next(filter(None, world().on_every_rank(lambda: fault)), None):
            log.warning("The step cannot be %s (%s), so it goes on eagerly.", name, fault)
            self.compiled, self.replays = None, False
            self.forget_graphs()
        elif is_checked and self.checked == CHECKED_STEPS:
            log.info("The step is %s. That took %.0f s, outside the budget.", name, self.seconds)

    def _record(self, step: Step, dry: StepInputs) -> None:
        static = tree_map_only(Tensor, torch.clone, dry)
        if self.checked < CHECKED_STEPS:
            gc.collect()  # what is left of the eager step's autograd graph is tied to its stream
        torch.cuda.empty_cache()  # each stream, and the graphs, keep freed memory to themselves
        with side_stream(self.device):
            self._with_forked_rng(lambda: self._launch(step, static))  # compiles
        torch.cuda.empty_cache()
        pool = next((graph.pool() for graph in self.graphs.values()), None)
        graph = Graph(lambda: self._launch(step, static), _tensors(static), pool)
        self.graphs[self._signature(dry)] = graph
        if len(self.graphs) > MOST_RECORDINGS:
            del self.graphs[next(iter(self.graphs))]

    def _with_forked_rng(self, work: Callable[[], Tensor]) -> Tensor:
        """Runs `work` and restores the random state, so that each run of a step draws alike."""
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices, device_type=self.device.type if devices else "cuda"):
            return work()


def _tensors(inputs: StepInputs) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


def _difference(found: Tensor, expected: Tensor) -> str | None:
    ours, eager = Outcome.of(found.cpu()), Outcome.of(expected.cpu())
    if not (eager.total_loss + eager.grad_norm).isfinite():
        return None  # the run has diverged, which the loop will say
    if not abs(ours.total_loss - eager.total_loss) <= LOSS_TOLERANCE * abs(eager.total_loss):
        losses = (float(outcome.total_loss / outcome.units) for outcome in (ours, eager))
        return "its loss is {:.4g}, and the eager one {:.4g}".format(*losses)
    if not (ours.norms - eager.norms).norm() <= GRADIENT_TOLERANCE * eager.norms.norm():
        return "its gradients differ from the eager ones"
    return None


def _seconds(objective: Objective, recipe: Recipe, hardware: Hardware, budget: Budget) -> float:
    """Estimates a run's length by nominal speed, so that a command always takes the same path."""
    if budget.minutes:
        return 60 * budget.minutes
    config = objective.trunk.config
    tokens = (budget.steps or 0) * recipe.batch_size * config.context / world().size
    return 3 * tokens * cost(config).macs_per_token / hardware.speed().macs_per_second
