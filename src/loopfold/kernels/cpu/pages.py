"""Large tensors in huge pages, which take less than half the time to fill for the first time."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20


def empty_large(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Equals `torch.empty` on the CPU. All of it is about to be written."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    first, end = (
        -(-tensor.data_ptr() // HUGE_PAGE),
        (tensor.data_ptr() + tensor.nbytes) // HUGE_PAGE,
    )
    if sys.platform == "linux" and first < end:
        start, size = ctypes.c_void_p(first * HUGE_PAGE), ctypes.c_size_t((end - first) * HUGE_PAGE)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor
