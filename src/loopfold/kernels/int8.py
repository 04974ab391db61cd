"""8-bit weights, and the products with them.

Each output has one scale for each block of 32 inputs. A product rounds its rows in the same blocks,
so that the native kernel can sum a block in integers. The portable path is its definition.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from loopfold.errors import LoopfoldError
from loopfold.kernels.cpu import native, structs
from loopfold.kernels.cpu.memory import empty_large
from loopfold.kernels.reference import activated

BLOCK, PANEL = 32, 16  # inputs that share a scale, and outputs that lie side by side
WEIGHTS_AT_ONCE = 1 << 19  # while quantising, so that no float32 copy of a large layer is made
REMEDY = "load it without int8=True"

aten = torch.ops.aten


class Int8Weight(Tensor):
    """Stands for a float32 weight [outputs, inputs], or a stack [experts, inputs, outputs].

    `codes` is [experts or 1, panels, blocks, 8, 16 outputs, 4 inputs], with 128 added to each.
    `scales` is [experts or 1, panels, blocks, 16], in bfloat16. It cannot be changed. Any operator
    that reads it, and is no view, gets its values in float32.
    """

    codes: Tensor
    scales: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, codes: Tensor, scales: Tensor, shape: Sequence[int]) -> "Int8Weight":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=codes.device)
        weight.codes, weight.scales = codes, scales
        # So that loading need not wrap it, since its first operator imports 60 MB of torch.
        weight._is_param = True
        return weight

    @classmethod
    def of(cls, weight: Tensor, after_each: Callable[[], object] = lambda: None) -> "Int8Weight":
        """Quantises a CPU's weight in pieces, and calls `after_each` when one has been read."""
        matrices = weight.mT if weight.ndim == 3 else weight[None]
        count, outputs, inputs = matrices.shape
        grid = count, -(-outputs // PANEL), -(-inputs // BLOCK)
        codes = empty_large((*grid, BLOCK // 4, PANEL, 4), torch.uint8)
        scales = empty_large((*grid, PANEL), torch.bfloat16)
        step, kernel = max(1, WEIGHTS_AT_ONCE // (PANEL * inputs)), native.kernel()
        pack = kernel.quantise if kernel else _pack
        for number, matrix in enumerate(matrices):
            for first in range(0, grid[1], step):
                piece = matrix[first * PANEL : (first + step) * PANEL]
                pack(piece, *(part[number, first : first + step] for part in (codes, scales)))
                after_each()
        return cls(codes, scales, weight.shape)

    def matrix(self, expert: int = 0) -> Tensor:
        """Returns one matrix in float32, as [outputs, inputs]."""
        outputs, inputs = self.shape[:0:-1] if self.ndim == 3 else self.shape
        codes, scales = self.codes[expert].movedim(3, 1), self.scales[expert].mT
        return _values(codes.flatten(0, 1), scales.flatten(0, 1))[:outputs, :inputs]

    def dequantize(self) -> Tensor:
        """Returns the whole weight in float32."""
        if self.ndim == 2:
            return self.matrix()
        return torch.stack([self.matrix(expert).T for expert in range(len(self))])

    @property
    def data(self) -> Tensor:
        raise _refusal("data")

    @data.setter
    def data(self, value: Tensor) -> None:
        raise _refusal("data")

    def share_memory_(self) -> "Int8Weight":
        self.codes.share_memory_()
        self.scales.share_memory_()
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight(shape={list(self.shape)}, device='{self.device}')"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["codes", "scales"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], _: None, shape: Any, __: Any) -> Tensor:
        return Int8Weight(parts["codes"], parts["scales"], shape)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, own = kwargs or {}, args[0]
        if op in (aten.detach.default, aten.alias.default, aten.clone.default):
            with torch.inference_mode(own.is_inference()):
                return cls(own.codes, own.scales, own.shape)
        if op.overloadpacket is aten.to:  # which inference mode leaves whole
            return op.decompose(*args, **kwargs)
        if op is aten._to_copy.default and kwargs.get("dtype") in (None, torch.float32):
            device = kwargs.get("device", own.device)
            return cls(own.codes.to(device), own.scales.to(device), own.shape)
        if op is aten.embedding.default:
            return _entries(own, args[1])
        given = dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
        aliased = [given.get(one.name) for one in op._schema.arguments if one.alias_info]
        if op is aten._to_copy.default or any(isinstance(x, cls) for x in tree_leaves(aliased)):
            raise _refusal(op)
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return op(*args, **kwargs)


def _refusal(what: object) -> LoopfoldError:
    return LoopfoldError(
        f"an int8 weight cannot be changed, cast or viewed ({what}); read its dequantize(), or "
        f"{REMEDY}"
    )


def _pack(piece: Tensor, codes: Tensor, scales: Tensor) -> None:
    panels, blocks, _ = scales.shape
    values = piece.new_zeros(panels * PANEL, blocks * BLOCK, dtype=torch.float32)
    values[: len(piece), : piece.shape[1]] = piece
    values = values.view(panels, PANEL, blocks, BLOCK)
    # A scale is raised by more than bfloat16 may round it down, so that no code passes 127.
    own = (values.abs().amax(3, keepdim=True) * (1.004 / 127)).clamp_min(1e-30).bfloat16()
    whole = values.div_(own.float()).round_().add_(128).to(torch.uint8)
    codes.view(torch.int32)[..., 0].copy_(whole.view(torch.int32).movedim(1, 3))
    scales.copy_(own[..., 0].mT)


def _values(codes: Tensor, scales: Tensor) -> Tensor:
    """Turns codes [..., blocks, 8, 4] and scales [..., blocks] into floats [..., inputs]."""
    return codes.flatten(-2).float().sub_(128).mul_(scales[..., None].float()).flatten(-2)


def _entries(table: Int8Weight, ids: Tensor) -> Tensor:
    if ids.is_cpu and ids.numel() and not 0 <= ids.min() <= ids.max() < len(table):
        raise IndexError("index out of range")
    panels, lanes = ids // PANEL, ids % PANEL
    found = _values(table.codes[0, panels, :, :, lanes], table.scales[0, panels, :, lanes])
    return found[..., : table.shape[1]]


def rounded(x: Tensor) -> Tensor:
    """Returns the rows of x as a product sees them, in float32."""
    blocks = F.pad(x.float(), (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30)
    return ((blocks * scales.reciprocal()).round() * scales).flatten(-2)[..., : x.shape[-1]]


def linear(x: Tensor, weight: Int8Weight, bias: Tensor | None) -> Tensor:
    """Equals `F.linear` on rounded rows."""

    def product(x: Tensor) -> Tensor:
        if kernel := _kernel_for(x, weight):
            own = None if bias is None else bias.float().expand(len(weight)).contiguous()
            return kernel.apply_layer(structs.Matrix.of(weight, own), x)
        return F.linear(rounded(x), weight.matrix(), bias)

    return _without_gradient(product, x)


def expert_product(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Any, second: Any, rows: int
) -> Tensor:
    """Equals `experts.expert_product` on rounded rows, for flat routes and int8 weights."""

    def product(x: Tensor) -> Tensor:
        if kernel := _kernel_for(x, first):
            return kernel.infer_experts(x, chosen, gates, first, second, rows)
        y = x.new_zeros(rows, (first if second is None else second).shape[2])
        for expert in chosen.unique().tolist():
            routes = (chosen == expert).nonzero()[:, 0]
            out = F.linear(rounded(x[routes // (len(chosen) // len(x))]), first.matrix(expert))
            if second is not None:
                out = F.linear(rounded(activated(out, second)), second.matrix(expert))
            y.index_add_(0, routes // (len(chosen) // rows), out * gates[routes, None])
        return y

    return _without_gradient(product, x)


def _kernel_for(x: Tensor, weight: Int8Weight) -> native.Kernel | None:
    return native.kernel() if weight.is_cpu and x.numel() and native.may_take(x) else None


def _without_gradient(product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return _Untrainable.apply(product, x) if torch.is_grad_enabled() else product(x)


class _Untrainable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return product(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise LoopfoldError(f"a model in int8 has no gradients; to train it, {REMEDY}")
