"""bfloat16 copies of the float32 weights that fit one exactly, which are half as much to read.

A copy's memory is kept for as long as its weight lives, since filling new memory is slow. A write
through `.data` leaves no trace, so each new user compares all of the copy with the weight.
"""

import ctypes

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from loopfold.kernels.cpu.native import Kernel
from loopfold.kernels.cpu.pages import empty_large

SAMPLED = 32  # values of a weight, which are compared at every token

KEPT = WeakTensorKeyDictionary()  # by weight


class Copy:
    """A weight's copy, and the means to notice quickly that the weight has been written to."""

    def __init__(self, weight: Tensor, values: Tensor) -> None:
        self.weight, self.values, self._is_versioned = weight, values, not weight.is_inference()
        floats = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
        self._sample = memoryview(floats)[:: weight.numel() // SAMPLED | 1]
        self._then = self._state()

    @classmethod
    def of(cls, kernel: Kernel, weight: Tensor) -> "Copy | None":
        """Returns None if a bit would be lost."""
        values = KEPT.pop(weight, None)
        if is_new := values is None or values.shape != weight.shape:
            values = empty_large(weight.shape, torch.bfloat16)
        if not kernel.copy_as_bf16(weight, values, is_new):
            return None
        KEPT[weight] = values
        return cls(weight, values)

    def is_current(self) -> bool:
        """It reads the weight's old address, so ask only once that is known to be the same."""
        return self._state() == self._then

    def _state(self) -> tuple[int, bytes]:
        return self.weight._version if self._is_versioned else 0, self._sample.tobytes()


def forget_copies(module: nn.Module) -> None:
    """Frees those of the module's weights."""
    for weight in module.parameters() if KEPT else ():
        KEPT.pop(weight, None)
