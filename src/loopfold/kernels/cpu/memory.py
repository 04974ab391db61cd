"""Memory for the native kernel's weights: huge pages, and lossless copies in bfloat16.

A float32 weight whose values all fit bfloat16 gets a copy, which is half as much to read. The
copy's memory is kept for as long as the weight lives, since filling new memory is slow. A write
through `.data` leaves no trace, so each new user compares all of the copy with the weight.
"""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from loopfold.kernels.cpu.native import Kernel

HUGE_PAGE = 2 << 20

SAMPLED = 32  # values of a weight, which are compared at every token

# By storage, since torch refuses to swap a tensor that has a weak reference.
KEPT: WeakKeyDictionary[torch.UntypedStorage, dict[int, Tensor]] = WeakKeyDictionary()


def empty_large(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Equals `torch.empty` on the CPU, in huge pages, whose first fill takes half the time."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    first = -(-tensor.data_ptr() // HUGE_PAGE)
    end = (tensor.data_ptr() + tensor.nbytes) // HUGE_PAGE
    if sys.platform == "linux" and first < end:
        start, size = ctypes.c_void_p(first * HUGE_PAGE), ctypes.c_size_t((end - first) * HUGE_PAGE)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


class Copy:
    """A weight's copy in bfloat16, which can tell quickly if the weight has been written to."""

    def __init__(self, weight: Tensor, values: Tensor) -> None:
        self.weight, self.values, self._is_versioned = weight, values, not weight.is_inference()
        floats = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
        self._sample = memoryview(floats)[:: weight.numel() // SAMPLED | 1]
        self._then = self._state()

    @classmethod
    def of(cls, kernel: Kernel, weight: Tensor) -> "Copy | None":
        """Returns the weight's copy, or None if a bit would be lost."""
        kept, offset = KEPT.get(weight.untyped_storage(), {}), int(weight.storage_offset())
        values = kept.pop(offset, None)
        is_new = values is None or values.shape != weight.shape
        if values is None or is_new:
            values = empty_large(weight.shape, torch.bfloat16)
        if not kernel.copy_as_bf16(weight, values, is_new):
            return None
        KEPT[weight.untyped_storage()] = kept | {offset: values}
        return cls(weight, values)

    def is_current(self) -> bool:
        """Whether the weight is unchanged. Ask only if it is known to have its old address."""
        return self._state() == self._then

    def _state(self) -> tuple[int, bytes]:
        return self.weight._version if self._is_versioned else 0, self._sample.tobytes()


def forget_copies(module: nn.Module) -> None:
    """Frees the copies of the module's weights."""
    for weight in module.parameters() if KEPT else ():
        if type(weight) is nn.Parameter and weight.layout == torch.strided:
            KEPT.pop(weight.untyped_storage(), None)
