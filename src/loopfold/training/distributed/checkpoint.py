"""A checkpoint that several processes write together, and any number of them can read.

It is a folder of `torch.distributed.checkpoint`'s, with the tensors under their numbers, and an
outline: the state without the tensors' values, and a checksum of each file.
"""

import errno
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from loopfold.files import writing
from loopfold.training.distributed.group import world

OUTLINE = "outline.pt"


def write(
    folder: Path, state: dict[str, Any], write_file: Callable[[Path, dict[str, Any]], None]
) -> None:
    """Writes a checkpoint, which gets its name only when every process has written its part."""
    import torch.distributed.checkpoint as dcp  # slow to import

    begun = folder.with_name(f".{folder.name}.partial")
    world().on_rank_zero(partial(shutil.rmtree, begun, ignore_errors=True))
    with writing(folder), _own_errors():
        dcp.save(_numbered(state), checkpoint_id=begun, process_group=world().control)
    names = world().on_rank_zero(lambda: sorted(path.name for path in begun.iterdir()))
    outline = tree_map_only(Tensor, _without_values, state) | {"files": _checksums(begun, names)}

    def finish() -> None:
        write_file(begun / OUTLINE, outline)
        with writing(folder):
            shutil.rmtree(folder, ignore_errors=True)
            begun.rename(folder)

    world().on_rank_zero(finish)


def is_whole(folder: Path, outline: dict[str, Any]) -> bool:
    """Returns whether the files have their checksums, and their index holds nothing but data."""
    from loopfold.training.distributed.index import is_readable

    has_its_files = _checksums(folder, list(outline["files"])) == outline["files"]
    return has_its_files and world().on_rank_zero(partial(is_readable, folder))


def fill(folder: Path, state: dict[str, Any]) -> None:
    """Reads into the tensors of `state`, or into this process's parts of them."""
    import torch.distributed.checkpoint as dcp

    from loopfold.training.distributed.index import DataReader

    with _own_errors(), warnings.catch_warnings(action="ignore"):  # that it runs in one process
        dcp.load(_numbered(state), storage_reader=DataReader(folder), no_dist=True)


def _numbered(state: dict[str, Any]) -> dict[str, Tensor]:
    tensors = (leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor))
    return {str(number): tensor for number, tensor in enumerate(tensors)}


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _checksums(folder: Path, names: list[str]) -> dict[str, int | None]:
    own = names[world().rank :: world().size]
    parts = world().on_every_rank(lambda: {name: _checksum(folder / name) for name in own})
    return {name: value for part in parts for name, value in part.items()}


def _checksum(path: Path) -> int | None:
    value = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 24):
                value = zlib.crc32(chunk, value)
    except OSError:
        return None
    return value


@contextmanager
def _own_errors() -> Iterator[None]:
    """Unwraps the errors of all processes, which torch gathers into one that is no `Exception`."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        yield
    except CheckpointException as errors:
        error, _ = next(iter(errors.failures.values()))
        if "unexpected pos" in str(error) or "write failed" in str(error):  # torch.save's words
            raise OSError(errno.ENOSPC, "a write was cut short") from None
        raise error from None
