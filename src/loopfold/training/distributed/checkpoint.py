"""A checkpoint that several processes write together, and any number of them can read.

It is a folder of `torch.distributed.checkpoint`'s, with the tensors under their numbers, and an
outline: the state without the tensors' values, and a checksum of each file.

Reads the index of a `torch.distributed.checkpoint` folder without the power to run code.

The index is a pickle, and torch's own reader calls whatever it names.
"""

import errno
import pickle
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader, Metadata
from torch.utils._pytree import tree_leaves, tree_map_only

from loopfold.files import writing
from loopfold.training.distributed.group import world

OUTLINE = "outline.pt"


def write(
    folder: Path, state: dict[str, Any], write_file: Callable[[Path, dict[str, Any]], None]
) -> None:
    """The folder gets its name only when every process has written its part."""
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
    """Checksums catch damage. An index that is more than data counts as damage too."""
    from loopfold.training.distributed.checkpoint import is_readable

    has_its_files = _checksums(folder, list(outline["files"])) == outline["files"]
    return has_its_files and world().on_rank_zero(partial(is_readable, folder))


def fill(folder: Path, state: dict[str, Any]) -> None:
    """Reads into the tensors of `state`, or into this process's parts of them."""
    import torch.distributed.checkpoint as dcp

    from loopfold.training.distributed.checkpoint import DataReader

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
    """torch gathers the errors of all processes into one that is no `Exception`."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        yield
    except CheckpointException as errors:
        error, _ = next(iter(errors.failures.values()))
        if "unexpected pos" in str(error) or "write failed" in str(error):  # torch.save's words
            raise OSError(errno.ENOSPC, "a write was cut short") from None
        raise error from None


INDEX = ".metadata"

# The records that describe tensors. That of other objects is absent, since torch unpickles those.
_RECORDS = {
    "torch.distributed.checkpoint.metadata": (
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, one in vars(torch).items() if isinstance(one, torch.dtype))),
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"):
            return PurePath  # where the checkpoint was written, which nothing reads
        if name not in _RECORDS.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is no part of an index")
        return super().find_class(module, name)


class DataReader(FileSystemReader):
    """A reader of checkpoints that builds nothing but tensors and the records of their places."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with (Path(self.path) / INDEX).open("rb") as file:
            return _DataUnpickler(file).load()


def is_readable(folder: Path) -> bool:
    try:
        return isinstance(DataReader(folder).read_metadata(), Metadata)
    except MemoryError:
        raise
    except Exception:  # damage can raise anything
        return False
