"""A copy of a run's log for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from loopfold.files import writing

Listener = Callable[[dict[str, Any]], None]


@contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Listener]:
    """What an earlier attempt logged from `first_step` on is hidden, as in metrics.jsonl."""
    from torch.utils.tensorboard import SummaryWriter

    def add(entry: dict[str, Any]) -> None:
        for name in entry.keys() - {"step"}:
            writer.add_scalar(name, float(entry[name]), entry["step"])

    with writing(folder):
        writer = SummaryWriter(folder, purge_step=first_step, flush_secs=10)
    with writer:
        yield add
