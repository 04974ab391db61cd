"""The processes that torchrun started together, or this one alone, and their collectives."""

import atexit
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from loopfold.errors import LoopfoldError, first_line
from loopfold.launch import launched_rank

T = TypeVar("T")

STEP_TIMEOUT = timedelta(minutes=10)  # for a process that hangs
WAIT_TIMEOUT = timedelta(days=7)  # while rank 0 tokenises, searches or writes
_LOST = re.compile(r"by peer|Broken pipe|Timed out|remote process|Connection closed", re.IGNORECASE)


@dataclass(frozen=True)
class ProcessGroup:
    """The processes of a run. Every rank must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    control: Any = None  # a group for small values and long waits; None without torchrun

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @property
    def is_distributed(self) -> bool:
        return self.control is not None

    def own_indices(self, batch: int) -> range:
        """Returns the rows of a batch that this rank trains on."""
        return range(self.rank * batch // self.size, (self.rank + 1) * batch // self.size)

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums a tensor over the ranks, in place and on its device, without waiting for a GPU."""
        if self.is_distributed:
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_max(self, *values: float) -> list[float]:
        if not self.is_distributed:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def on_every_rank(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on each rank, and returns all results. A refusal is raised on all."""
        if not self.is_distributed:
            return [work()]
        own: tuple[T | None, str | None]
        try:
            own = work(), None
        except LoopfoldError as error:
            own = None, str(error)
        outcomes: list[Any] = [None] * self.size
        with lost_ranks():
            dist.all_gather_object(outcomes, own, self.control)
        if refusal := next((message for _, message in outcomes if message), None):
            raise LoopfoldError(refusal)
        return [result for result, _ in outcomes]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0. The others wait, and all return its result."""
        return cast(T, self.on_every_rank(lambda: work() if self.is_rank_zero else None)[0])

    def broadcast(self, value: T) -> T:
        """Returns the value that rank 0 has."""
        return self.on_rank_zero(lambda: value)


@functools.cache
def world() -> ProcessGroup:
    """Returns this process's group, which it joins at the first call."""
    if launched_rank() is None:
        return ProcessGroup()
    with lost_ranks():
        if not dist.is_initialized():
            has_gpu = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if has_gpu else "gloo", timeout=STEP_TIMEOUT
            )
            atexit.register(dist.destroy_process_group)
        control = dist.new_group(backend="gloo", timeout=WAIT_TIMEOUT)
    return ProcessGroup(dist.get_rank(), dist.get_world_size(), control)


@contextmanager
def lost_ranks() -> Iterator[None]:
    """Turns the error of a lost or unreachable process into a message."""
    try:
        yield
    except Exception as error:
        if launched_rank() is None:
            raise
        atexit.unregister(dist.destroy_process_group)  # it would wait for the others
        if not (isinstance(error, RuntimeError) and _LOST.search(str(error))):
            raise
        cause = re.sub(r"^\[.*?\] *", "", first_line(error)).partition(". ")[0]
        raise LoopfoldError(
            f"another process of this run has ended or cannot be reached ({cause}). The same "
            "command resumes from the last checkpoint"
        ) from None
