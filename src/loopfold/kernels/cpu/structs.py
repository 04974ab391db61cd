"""The native kernel's structs, field for field as the headers in csrc/ declare them.

They hold bare addresses, so whoever makes one must keep its tensors alive.
"""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

from torch import Tensor

PLACEMENTS = ("pre", "post", "peri")
WEIGHTINGS = ("sigmoid", "softmax", "softmax of the chosen")
ACTIVATIONS = ("relu", "relu2", "gelu", "gelu_tanh", "silu")


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class ExpertProblem(Structure):
    _fields_ = [
        *fields(c_int64, "threads routes experts in_rows out_rows in_width hidden_width out_width"),
        *fields(c_void_p, "chosen gates x first second hidden"),
        *fields(c_int64, "is_gated"),
        *fields(c_void_p, "first_copy second_copy"),
    ]


class Dense(Structure):
    _fields_ = fields(c_int64, "inputs outputs is_bf16") + fields(c_void_p, "weight bias")

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> "Dense":
        outputs, inputs = weight.shape
        return cls(inputs, outputs, weight.element_size() == 2, address(weight), address(bias))


class NormStruct(Structure):
    _fields_ = fields(c_void_p, "weight bias")


class Experts(Structure):
    _fields_ = [
        *fields(c_int64, "count active weighting is_gated"),
        *fields(Dense, "router"),
        *fields(c_void_p, "first second first_copy second_copy"),
    ]


class BlockStruct(Structure):
    _fields_ = [
        *fields(c_int64, "width heads size rotated_pairs unit_heads hidden placement activation"),
        *fields(c_double, "eps"),
        *fields(c_int64, "span normed_together"),
        *fields(c_void_p, "taps frequencies query_norm key_norm"),
        *fields(NormStruct, "attention_norm feed_forward_norm"),
        *fields(Dense, "query key value output gate up down"),
        *fields(Experts, "value_experts output_experts feed_forward_experts"),
    ]


class Place(Structure):
    _fields_ = fields(c_int64, "rows size stride capacity") + fields(
        c_void_p, "count index slot scales"
    )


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
