"""The native kernel's structs, field for field as the headers in csrc/ declare them.

Each has `Struct` after its name where a module has that name too. They hold bare addresses, so
whoever makes one must keep its tensors alive.
"""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

# The values of the enums, in order.
PLACEMENTS = ("pre", "post", "peri")
WEIGHTINGS = ("sigmoid", "softmax", "softmax of the chosen")
ACTIVATIONS = ("relu", "relu2", "gelu", "gelu_tanh", "silu")
MIXERS = ("attention", "stick-breaking", "convolution")
WEIGHINGS = ("softmax", "stick", "two-sided stick")
FOLDS = (None, "pool", "max pool", "unpool")
INJECTIONS = ("none", "add", "multiply", "linear")
HALTINGS = (None, "settling", "gated")


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = fields(c_int64, "inputs outputs") + fields(
        c_void_p, "values halves bytes scales bias adapter"
    )

    @classmethod
    def of(cls, weight: Any, bias: Tensor | None = None) -> "Matrix":
        """Describes a weight [outputs, inputs] or [experts, inputs, outputs], or None for none."""
        if weight is None:
            return cls()
        inputs, outputs = weight.shape[1:] if weight.ndim == 3 else weight.shape[::-1]
        matrix = cls(inputs, outputs, bias=address(bias))
        if hasattr(weight, "codes"):  # an `Int8Weight`
            matrix.bytes, matrix.scales = address(weight.codes), address(weight.scales)
        elif weight.dtype == torch.bfloat16:
            matrix.halves = address(weight)
        else:
            matrix.values = address(weight)
        return matrix


class ExpertProblem(Structure):
    _fields_ = [
        *fields(c_int64, "threads routes experts in_rows out_rows"),
        *fields(c_void_p, "chosen gates x hidden"),
        *fields(Matrix, "first second"),
    ]


class AttentionStruct(Structure):
    _fields_ = [
        *fields(c_int64, "rows queries heads size keys key_heads value_size"),
        *fields(c_int64, "to_next_first to_next_end skips_own weighing"),
        *fields(c_void_p, "q k v sides first end seen"),
        *fields(c_int64, "ratio apart table_stride"),
        *fields(c_void_p, "by_distance table by_type differ"),
    ]


class AttentionGradients(Structure):
    _fields_ = fields(c_void_p, "q k v sides")


class Shifted(Structure):
    _fields_ = [
        *fields(c_int64, "rows states heads size grids"),
        *fields(c_void_p, "q k v bias reads shifts bounds"),
    ]


class RowNorm(Structure):
    _fields_ = [
        *fields(c_int64, "rows width unit pairs heads places"),
        *fields(c_double, "eps"),
        *fields(c_void_p, "weight cos sin"),
    ]

    @classmethod
    def of(cls, eps: float | None, x: Any, weight: Any, cos: Any, sin: Any) -> "RowNorm":
        width, pairs = x.shape[-1], 0 if cos is None else cos.shape[-1]
        turning = (pairs, x.shape[-2], cos.numel() // pairs) if pairs else (0, 1, 1)
        arrays = map(address, (weight, cos, sin))
        return cls(x.numel() // width, width, eps is not None, *turning, eps or 0, *arrays)


class NormStruct(Structure):
    _fields_ = [*fields(c_void_p, "weight bias"), ("size", c_int64), ("eps", c_double)]


class Experts(Structure):
    _fields_ = fields(c_int64, "count active weighting") + fields(Matrix, "router first second")


class BlockStruct(Structure):
    _fields_ = [
        *fields(c_int64, "width heads size rotated_pairs unit_heads span"),
        *fields(c_int64, "mixer placement activation"),
        *fields(c_void_p, "taps frequencies"),
        *fields(NormStruct, "attention_norm feed_forward_norm query_norm key_norm"),
        *fields(Matrix, "query key value output gate up down"),
        *fields(Experts, "value_experts output_experts feed_forward_experts"),
    ]

    @property
    def kept(self) -> tuple[int, int]:
        """The heads in its cache slot, and its parts: keys and values, or values alone."""
        is_convolution = MIXERS[self.mixer] == "convolution"
        return (1, 1) if is_convolution else (self.key.outputs // self.size, 2)


class StoreStruct(Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_int64, "capacity to_values to_next_visit")

    @classmethod
    def of(cls, data: Tensor, number: int = 0, block: int = 0) -> "StoreStruct":
        """Describes the first row of a `StageCache`'s data, from the given visit on."""
        strides = data.stride()
        start = data.data_ptr() + data.itemsize * (number * strides[0] + block * strides[1])
        return cls(start, data.shape[5], strides[2], strides[1])


class Place(Structure):
    _fields_ = [
        *fields(c_int64, "rows size stride to_next_row"),
        *fields(c_void_p, "count index scales"),
        *fields(StoreStruct, "store"),
    ]


class StepStruct(Structure):
    _fields_ = fields(c_int64, "kind block number")


class StageStruct(Structure):
    _fields_ = [
        *fields(
            c_int64, "stride ratio step_count block_count passes variants fold injection halting"
        ),
        *fields(c_double, "damping threshold"),
        *fields(c_void_p, "steps blocks repeat_scales inject_scale"),
        *fields(Matrix, "fold_weight inject_weight positions gate"),
        *fields(NormStruct, "norm"),
    ]


class ModelStruct(Structure):
    _fields_ = [
        *fields(c_int64, "width stage_count"),
        *fields(c_double, "embed_scale"),
        *fields(c_void_p, "stages"),
        *fields(Matrix, "embedding bigrams positions head"),
        *fields(NormStruct, "norm"),
    ]


class Memory(Structure):
    _fields_ = fields(StoreStruct, "store") + fields(c_void_p, "folded")
