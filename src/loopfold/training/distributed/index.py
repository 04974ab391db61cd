"""Reads the index of a `torch.distributed.checkpoint` folder without the power to run code.

The index is a pickle, and torch's own reader calls whatever it names.
"""

import pickle
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata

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
