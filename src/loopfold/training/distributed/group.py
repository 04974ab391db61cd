"""The processes that torchrun started together, or this one alone, and how they agree."""

import atexit
import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from loopfold.errors import LoopfoldError, first_line
from loopfold.progress import launched_rank

T = TypeVar("T")

STEP_TIMEOUT = timedelta(minutes=10)  # for a process that hangs
WAIT_TIMEOUT = timedelta(days=7)  # while the lead tokenises, searches or writes
_LOST = re.compile(r"by peer|Broken pipe|Timed out|remote process|Connection closed", re.IGNORECASE)


@dataclass(frozen=True)
class Team:
    """Every member must make the same calls, in the same order. The lead alone writes files."""

    rank: int = 0
    size: int = 1
    waiting: Any = None  # a group for small values and long waits; None without torchrun

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def launched(self) -> bool:
        return self.waiting is not None

    def share(self, rows: int) -> range:
        return range(self.rank * rows // self.size, (self.rank + 1) * rows // self.size)

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place and on the tensor's device, so the host does not wait for a GPU."""
        if self.launched:
            dist.all_reduce(tensor)
        return tensor

    def most(self, *values: float) -> list[float]:
        if not self.launched:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def by_each(self, work: Callable[[], T]) -> list[T]:
        """The results by rank. If one member is refused, all are, in its words."""
        if not self.launched:
            return [work()]
        own: tuple[T | None, str | None]
        try:
            own = work(), None
        except LoopfoldError as error:
            own = None, str(error)
        outcomes: list[Any] = [None] * self.size
        with lost_members():
            dist.all_gather_object(outcomes, own, self.waiting)
        if refusal := next((message for _, message in outcomes if message), None):
            raise LoopfoldError(refusal)
        return [result for result, _ in outcomes]

    def by_lead(self, work: Callable[[], T]) -> T:
        """The others wait, and get its result."""
        return cast(T, self.by_each(lambda: work() if self.leads else None)[0])

    def leads_own(self, value: T) -> T:
        return self.by_lead(lambda: value)


@functools.cache
def team() -> Team:
    if launched_rank() is None:
        return Team()
    with lost_members():
        if not dist.is_initialized():
            has_gpu = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if has_gpu else "gloo", timeout=STEP_TIMEOUT
            )
            atexit.register(dist.destroy_process_group)
        waiting = dist.new_group(backend="gloo", timeout=WAIT_TIMEOUT)
    return Team(dist.get_rank(), dist.get_world_size(), waiting)


def on_this_host() -> tuple[int, int]:
    """This process's number among those of its host, and how many they are."""
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def lost_members() -> Iterator[None]:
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
