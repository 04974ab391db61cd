"""The native kernel's records for a handful of tokens, as csrc/few.h and csrc/block.h have them.

They hold bare addresses, so whoever makes one keeps its tensors alive.
"""

from ctypes import Structure, c_double, c_int64, c_void_p

from torch import Tensor

PLACEMENTS = ("pre", "post", "peri")
ACTIVATIONS = ("relu", "relu2", "gelu", "gelu_tanh", "silu")


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Dense(Structure):
    _fields_ = fields(c_int64, "inputs outputs narrow") + fields(c_void_p, "weight bias")

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> "Dense":
        outputs, inputs = weight.shape
        return cls(inputs, outputs, weight.element_size() == 2, address(weight), address(bias))


class Norm(Structure):
    _fields_ = fields(c_void_p, "weight bias")


class Experts(Structure):
    _fields_ = [
        *fields(c_int64, "count active"),
        *fields(Dense, "router"),
        *fields(c_void_p, "first second"),
    ]


class Block(Structure):
    _fields_ = [
        *fields(c_int64, "width heads size rotated_pairs unit_heads hidden placement activation"),
        *fields(c_double, "rotary_base eps"),
        *fields(Norm, "attention_norm feed_forward_norm"),
        *fields(Dense, "query key value output gate up down"),
        *fields(Experts, "value_experts output_experts feed_forward_experts"),
    ]


class Place(Structure):
    _fields_ = fields(c_int64, "rows size stride capacity") + fields(c_void_p, "count index slot")
