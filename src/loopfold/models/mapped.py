"""Weights as views of their file, so that loading never holds the file beside the model."""

import mmap
import os
import sys
from pathlib import Path
from weakref import WeakSet

import torch
from safetensors import safe_open
from torch import Tensor

_MAPS: WeakSet[mmap.mmap] = WeakSet()


def map_safetensors(path: Path) -> dict[str, Tensor]:
    """Equals `safetensors.torch.load_file`. Do not write to the tensors."""
    with path.open("rb") as opened:
        with safe_open(path, "pt") as file:  # which checks that the tensors fill it, end to end
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        is_replaced = not os.path.samestat(os.fstat(opened.fileno()), path.stat())
        if is_replaced or sys.byteorder == "big":
            return tensors
        mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)
    _MAPS.add(mapped)
    start = len(mapped) - sum(tensor.nbytes for tensor in tensors.values())
    for name, like in tensors.items():
        if like.numel():
            flat = torch.frombuffer(mapped, dtype=like.dtype, count=like.numel(), offset=start)
            tensors[name], start = flat.view(like.shape), start + like.nbytes
    return tensors


def release_pages() -> None:
    """Lets go of what has been read of those files. Whatever is needed again is read again."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapped in _MAPS:
            mapped.madvise(mmap.MADV_DONTNEED)
