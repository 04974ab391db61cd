"""The native CPU path: finds the library for this processor, checks it once, and calls it."""

import ctypes
import functools
import importlib.util
import logging
import os
from array import array
from collections.abc import Callable
from ctypes import POINTER
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.errors import LoopfoldError, require
from loopfold.kernels.cpu import structs
from loopfold.kernels.cpu.structs import address
from loopfold.kernels.key_ranges import KeyRanges
from loopfold.kernels.operators import gradients_of, is_transformed, needs_definition
from loopfold.kernels.portable import Gradients, Operands, agree, experts_agree

log = logging.getLogger(__name__)

# The builds, fastest first: the level of torch's own kernels that each needs, and what else.
BUILDS = {
    "avx512vnni": ("avx512", "avx512_vnni"),
    "avx512": ("avx512", None),
    "avx2vnni": ("avx2", "avx_vnni"),
    "avx2": ("avx2", None),
}

_INT, _POINTER, _BOOL = ctypes.c_int64, ctypes.c_void_p, ctypes.c_bool
_FLOAT32 = torch.empty(0, dtype=torch.float32, device="cpu")
_PLAIN = Tensor, torch.nn.Parameter
_ARGUMENTS: dict[str, list[Any]] = {  # of the functions in csrc/kernel.cpp
    "experts_forward": [POINTER(structs.ExpertProblem), _POINTER],
    "experts_backward": [POINTER(structs.ExpertProblem)] + [_POINTER] * 6 + [_BOOL],
    "dense_product": [_INT] * 4 + [_POINTER, _BOOL, _POINTER, _BOOL, _POINTER, _POINTER],
    "attention": [
        _INT,
        POINTER(structs.AttentionStruct),
        _POINTER,
        POINTER(structs.AttentionGradients),
    ],
    "shifted_attention": [_INT, POINTER(structs.Shifted)] + [_POINTER] * 5,
    "row_norm": [_INT, POINTER(structs.RowNorm)] + [_POINTER] * 4,
    "convolve": [_INT] * 5 + [_POINTER] * 5,
    "squared_relu": [_INT] * 2 + [_POINTER] * 3,
    "row_log_sum_exp": [_INT] * 3 + [_POINTER] * 2,
    "entropy_gradient": [_INT] * 3 + [_POINTER] * 4 + [ctypes.c_float],
    "gelu_tanh": [_INT, _INT, _POINTER],
    "apply_layer": [_INT, _INT, POINTER(structs.Matrix), _POINTER, _POINTER],
    "quantise": [_INT, POINTER(structs.Matrix)],
    "copy_as_bf16": [_INT, _INT, _POINTER, _POINTER, _BOOL],
    "visit_block": [_INT, POINTER(structs.BlockStruct), POINTER(structs.Place), _POINTER, _POINTER],
    "decode": [_INT, POINTER(structs.ModelStruct), _INT] + [_POINTER] * 4,
    "turn": [_INT, _POINTER, _POINTER],
}


class RelativeTerms(NamedTuple):
    """The scaled terms that Funnel adds to attention scores. See `RelativeAttention`."""

    by_distance: Tensor  # [batch, heads, queries, size]
    table: Tensor  # [heads, ratio × queries + keys, size]
    by_type: Tensor  # [batch, heads, queries, 2]
    differ: Tensor | None  # [batch, queries, keys]
    ratio: int
    apart: int


class Kernel:
    """One build of the C++ library, for float32 tensors on a CPU.

    `forward` and `backward` are the expert product, with the interface of `portable`. A method
    whose last argument is `grad` is a routine for `differentiable`.
    """

    def __init__(self, instructions: str) -> None:
        spec = importlib.util.find_spec(f"loopfold.kernels.cpu._native_{instructions}")
        if spec is None or spec.origin is None:
            raise FileNotFoundError("it was not built; reinstall loopfold with a C++ compiler")
        self.instructions = instructions
        self._library = ctypes.CDLL(spec.origin)
        for name, types in _ARGUMENTS.items():
            getattr(self._library, name).argtypes = types
        self._library.copy_as_bf16.restype = _BOOL
        self._library.turn.restype = ctypes.c_float

    def _call(self, name: str, *arguments: Any) -> Any:
        """Passes the thread count, and tensors as addresses. Frequent calls skip this."""
        values = [address(value) if isinstance(value, Tensor) else value for value in arguments]
        return getattr(self._library, name)(torch.get_num_threads(), *values)

    def forward(self, given: Operands, y: Tensor) -> None:
        self._library.experts_forward(_problem(given, y), y.data_ptr())

    def infer_experts(
        self, x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Any, rows: int
    ) -> Tensor:
        """Returns the expert product without gradients. The weights may be bfloat16 or int8."""
        y = x.new_empty(rows, (first if second is None else second).shape[2])
        self.forward(Operands.of(x, chosen, gates, first, second, None), y)
        return y

    def backward(self, given: Operands, grad_y: Tensor, grads: Gradients, add: bool) -> None:
        arrays = grad_y, *grads, torch.empty_like(given.hidden)
        self._library.experts_backward(_problem(given, grad_y), *map(address, arrays), add)

    def matmul(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        """Returns a @ b + bias. Either matrix may be the transpose of a contiguous one."""
        (m, k), n = a.shape, b.shape[1]
        bias = None if bias is None else bias.to(a.dtype).expand(n).contiguous()
        a_transposed, b_transposed = a.stride() == (1, m), b.stride() == (1, k)
        a, b = a if a_transposed else a.contiguous(), b if b_transposed else b.contiguous()
        c, sizes = a.new_empty(m, n), (torch.get_num_threads(), m, n, k)
        operands = a.data_ptr(), a_transposed, b.data_ptr(), b_transposed
        self._library.dense_product(*sizes, *operands, c.data_ptr(), address(bias))
        return c

    def attention(
        self,
        weighing: str,
        ranges: KeyRanges,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sides: Tensor | None,
        grad: Tensor | None,
        terms: RelativeTerms | None = None,
    ) -> list[Tensor | None]:
        """Attends over contiguous [batch, sequence, heads, size]. `terms` have no gradient."""
        (rows, queries, heads, _), (keys, key_heads, value_size) = q.shape, v.shape[1:]
        first, end = (ends.long().contiguous().expand(rows, queries) for ends in ranges[:2])
        seen = None if ranges.seen is None else ranges.seen.bool().expand(rows, keys).contiguous()
        arrays = map(address, (q, k, v, sides, first, end, seen))
        sizes = *q.shape, keys, key_heads, value_size, first.stride(0), end.stride(0)
        kind = structs.WEIGHINGS.index(weighing)
        problem = structs.AttentionStruct(*sizes, ranges.skips_own, kind, *arrays)
        if terms is not None:
            table = terms.table if terms.table[0].is_contiguous() else terms.table.contiguous()
            by_distance, by_type = (x.transpose(1, 2).contiguous() for x in terms[:3:2])
            differ = None if terms.differ is None else terms.differ.contiguous()
            problem.ratio, problem.apart, problem.table_stride = *terms[4:], table.stride(0)
            problem.by_distance, problem.by_type = address(by_distance), address(by_type)
            problem.table, problem.differ = address(table), address(differ)
        if grad is None:
            out = q.new_empty(rows, queries, heads, value_size)
            self._call("attention", problem, out, None)
            return [out]
        grad_q = torch.empty_like(q)
        by_head = [x.new_empty(rows, keys, heads, x.shape[3]) for x in (k, v)]
        grad_sides = None if sides is None else torch.empty_like(sides)
        grads = structs.AttentionGradients(*map(address, (grad_q, *by_head, grad_sides)))
        self._call("attention", problem, grad, grads)
        if key_heads < heads:
            by_head = [each.unflatten(2, (key_heads, -1)).sum(3) for each in by_head]
        return [grad_q, *by_head, grad_sides]

    def shifted_attention(
        self, shifts: Tensor, reads: Tensor, bounds: tuple[int, ...], *tensors: Any
    ) -> list[Tensor]:
        """Attends to keys at the shifts. `tensors` are q, k, v, bias, and a gradient or None."""
        q, k, v, bias, grad = tensors
        fits = reads.shape == (len(shifts), bounds[-1], q.shape[1]) and len(bias) == bounds[-1]
        require(fits and len(bounds) == q.shape[2] + 1, "the entries do not fit the queries")
        own = reads.float().contiguous(), shifts.long().contiguous(), torch.tensor(bounds)
        problem = structs.Shifted(*q.shape, len(shifts), *map(address, (q, k, v, bias, *own)))
        if grad is None:
            out = torch.empty_like(q)
            self._call("shifted_attention", problem, None, out, None, None, None)
            return [out]
        grads, by_row = list(map(torch.empty_like, (q, k, v))), bias.new_empty(len(q), len(bias))
        self._call("shifted_attention", problem, grad, *grads, by_row)
        return [*grads, by_row.sum(0)]

    def norm(
        self, eps: float | None, x: Tensor, weight: Any, cos: Any, sin: Any, grad: Tensor | None
    ) -> list[Tensor | None]:
        """Applies an RMS norm, a weight and RoPE. None for `eps`, `weight` or `cos` skips one."""
        out, grad_weight = torch.empty_like(x), None if weight is None else torch.empty_like(weight)
        norm = structs.RowNorm.of(eps, x, weight, cos, sin)
        self._call("row_norm", norm, x, grad, out, grad_weight)
        return [out, grad_weight, None, None]

    def convolve(self, x: Tensor, taps: Tensor, grad: Tensor | None) -> list[Tensor]:
        made = [torch.empty_like(x), torch.empty_like(taps)]
        self._call("convolve", *x.shape, len(taps), x, taps, grad, *made)
        return made

    def squared_relu(self, x: Tensor, grad: Tensor | None) -> list[Tensor]:
        out = torch.empty_like(x)
        self._call("squared_relu", x.numel(), x, grad, out)
        return [out]

    def full_attention(
        self, q: Tensor, k: Tensor, v: Tensor, seen: Tensor, terms: RelativeTerms | None = None
    ) -> Tensor:
        """Attends over [batch, heads, sequence, size], to the keys `seen` [batch or 1, keys]."""
        q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        ranges = KeyRanges.of_all(q.shape[1], seen.expand(k.shape[:2]))
        out: Any = self.attention("softmax", ranges, q, k, v, None, None, terms)[0]
        return out.transpose(1, 2)

    def log_sum_exp(self, x: Tensor) -> Tensor:
        totals = x.new_empty(len(x))
        self._call("row_log_sum_exp", *x.shape, x.contiguous(), totals)
        return totals

    def entropy_gradient(self, x: Tensor, totals: Tensor, targets: Tensor, scale: float) -> Tensor:
        x, targets, grad_x = x.contiguous(), targets.contiguous(), x.new_empty(x.shape)
        self._call("entropy_gradient", *x.shape, x, totals, targets, grad_x, scale)
        return grad_x

    def gelu_tanh_(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        self._call("gelu_tanh", x.numel(), x)
        return x

    def apply_layer(self, layer: structs.Matrix, x: Tensor) -> Tensor:
        require(x.shape[-1] == layer.inputs, f"a layer of {layer.inputs} inputs got {x.shape[-1]}")
        x, y = x.contiguous(), x.new_empty((*x.shape[:-1], layer.outputs))
        rows = x.numel() // layer.inputs
        self._library.apply_layer(torch.get_num_threads(), rows, layer, x.data_ptr(), y.data_ptr())
        return y

    def quantise(self, weight: Tensor, codes: Tensor, scales: Tensor) -> None:
        """Fills the contiguous `codes` and `scales` from a weight [outputs, inputs]."""
        weight = (weight if weight.dtype == torch.bfloat16 else weight.float()).contiguous()
        matrix = structs.Matrix.of(weight)
        matrix.bytes, matrix.scales = address(codes), address(scales)
        self._call("quantise", matrix)

    def copy_as_bf16(self, weight: Tensor, copy: Tensor, is_new: bool) -> bool:
        """Makes `copy` equal a contiguous float32 tensor. Returns False if bfloat16 cannot."""
        return self._call("copy_as_bf16", weight.numel(), weight, copy, is_new)

    def turn(self, a: Tensor, b: Tensor) -> float:
        """Equals `nn.halting.turn` for a single pair of vectors."""
        a, b = a.contiguous(), b.contiguous()
        return self._library.turn(min(a.numel(), b.numel()), a.data_ptr(), b.data_ptr())

    def visit_block(self, block: structs.BlockStruct, place: structs.Place, x: Tensor) -> Tensor:
        require(x.shape[2] == block.width, f"a block of width {block.width} got {x.shape[2]}")
        x = x.contiguous()
        y = torch.empty_like(x)
        self._library.visit_block(torch.get_num_threads(), block, place, x.data_ptr(), y.data_ptr())
        return y

    def decode(
        self, model: structs.ModelStruct, readings: list[int], ids: list[int], pairs: list[int]
    ) -> Tensor:
        """Returns logits. `readings` has the four fields of each `Reading` in csrc/decoder.h."""
        numbers = array("q", readings + ids + pairs)
        start = numbers.buffer_info()[0]
        arrays = start, start + 8 * len(readings), start + 8 * (len(readings) + len(ids))
        logits = _FLOAT32.new_empty(sum(readings[2::4]), model.head.outputs)
        threads, count = torch.get_num_threads(), len(readings) // 4
        self._library.decode(threads, model, count, *arrays, logits.data_ptr())
        return logits


def _problem(given: Operands, y: Tensor) -> structs.ExpertProblem:
    chosen, experts = given.chosen.numpy(), len(given.first)
    # The library would follow a bad index into other memory.
    require(0 <= chosen.min() <= chosen.max() < experts, "a chosen expert does not exist")
    counts = torch.get_num_threads(), len(chosen), experts, len(given.x), len(y)
    arrays = map(address, (given.chosen, given.gates, given.x, given.hidden))
    return structs.ExpertProblem(*counts, *arrays, *map(structs.Matrix.of, given[3:5]))


def differentiable(
    routine: Callable[..., Any], definition: Callable[..., Tensor], *inputs: Tensor | None
) -> Tensor:
    """Equals `definition(*inputs)`, by a routine of `Kernel`.

    `routine(*inputs, None)` returns a list whose first item is the output. Given the output's
    gradient, `routine(*inputs, grad)` returns the gradients of the inputs.
    """
    tensors = (None if tensor is None else tensor.contiguous() for tensor in inputs)
    return _Routine.apply(routine, definition, *tensors)


class _Routine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routine: Any, definition: Any, *inputs: Tensor | None) -> Tensor:
        ctx.routine, ctx.definition = routine, definition
        ctx.save_for_backward(*inputs)
        return routine(*inputs, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if needs_definition(grad):
            return None, None, *gradients_of(ctx.definition, ctx.saved_tensors, grad)
        return None, None, *ctx.routine(*ctx.saved_tensors, grad.contiguous())


def may_take(*tensors: Tensor) -> bool:
    """Whether the kernel can replace a torch operator: eager mode, and plain float32 on a CPU."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or is_transformed()
        or torch.is_autocast_enabled("cpu")
    ) and all(
        # A subclass, such as a fake tensor, may have no memory to point to.
        type(tensor) in _PLAIN and tensor.is_cpu and tensor.dtype == torch.float32
        for tensor in tensors
    )


def vectorised(*tensors: Tensor) -> "Kernel | None":
    """Returns the kernel, if it may take these tensors and has the SIMD code to beat torch."""
    found = kernel() if may_take(*tensors) and tensors[0].numel() else None
    return found if found and found.instructions != "plain" else None


def for_inference(*tensors: Tensor) -> "Kernel | None":
    """Equals `vectorised` while gradients are off, for routines without a backward pass."""
    watched = torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack()  # by a FLOP counter
    return None if watched else vectorised(*tensors)


def supported() -> tuple[str, ...]:
    """Returns the names of the builds that this processor can run, fastest first."""
    level, found = torch.backends.cpu.get_cpu_capability().lower(), torch.cpu.get_capabilities()
    levels = ("avx512", "avx2") if level == "avx512" else (level,)
    fitting = (
        name
        for name, (needed, extra) in BUILDS.items()
        if needed in levels and (extra is None or found.get(extra))
    )
    return *fitting, "plain"


@functools.cache
def kernel() -> Kernel | None:
    """Returns the fastest build that loads and passes its self-check. If none does, it warns."""
    choices = supported()
    if wanted := os.environ.get("LOOPFOLD_KERNEL"):
        if wanted == "portable":
            return None
        if wanted not in choices:
            raise LoopfoldError(
                f"LOOPFOLD_KERNEL is {wanted!r}; this machine takes {', '.join(choices)} "
                "or portable"
            )
        choices = (wanted,)
    for instructions in choices:
        try:
            candidate = Kernel(instructions)
        except OSError as error:
            reason = str(error)
            continue
        if _passes_self_check(candidate):
            return candidate
        reason = f"its {instructions} build gave wrong results in a self-check"
        break
    log.warning("Using the slower portable expert path, not the native kernel: %s.", reason)
    return None


def _passes_self_check(candidate: Kernel) -> bool:
    """Compares its routines with torch, at sizes that are no multiple of a SIMD vector."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        drawn = torch.arange(23 * 83, dtype=torch.float32, device="cpu").square().sin().view(23, 83)
        x = drawn[:, :42].reshape(1, 23, 2, 21).contiguous()
        h, rows, weight = x.transpose(1, 2), drawn[:5], drawn.cos().bfloat16()
        sdpa = F.scaled_dot_product_attention
        normed = F.rms_norm(drawn, (83,), drawn[0], 1e-6)
        causal: Any = candidate.attention(
            "softmax", KeyRanges.causal(23, x.device), x, x, x, None, None
        )
        pairs: list[Any] = [
            (causal[0], sdpa(h, h, h, is_causal=True).transpose(1, 2)),
            (candidate.full_attention(h, h, h, x[:, :, 0, 0] < 2), sdpa(h, h, h)),
            (candidate.gelu_tanh_(3 * x), F.gelu(3 * x, approximate="tanh")),
            (candidate.apply_layer(structs.Matrix.of(weight), rows), rows @ weight.float().T),
            (candidate.norm(1e-6, drawn, drawn[0], None, None, None)[0], normed),
            (candidate.squared_relu(drawn, None)[0], drawn.relu().square()),
            (candidate.log_sum_exp(drawn), drawn.logsumexp(1)),
        ]
        found, expected = zip(*pairs, strict=True)
        return agree(found, expected) and experts_agree(candidate.forward, candidate.backward)
