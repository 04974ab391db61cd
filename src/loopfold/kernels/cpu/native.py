"""The native CPU path: finds the library for this processor, checks it once, and calls it."""

import ctypes
import functools
import importlib.util
import logging
import os
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.errors import LoopfoldError, require
from loopfold.kernels.cpu import structs
from loopfold.kernels.cpu.structs import address, fields
from loopfold.kernels.portable import Gradients, Operands
from loopfold.kernels.self_check import agree, experts_agree

log = logging.getLogger(__name__)

INSTRUCTIONS = ("avx512", "avx2", "plain")  # a CPU that runs one also runs those after it

_INT, _POINTER, _BOOL = ctypes.c_int64, ctypes.c_void_p, ctypes.c_bool
_PLAIN = Tensor, torch.nn.Parameter
_SIZES = "threads routes experts in_rows out_rows in_width hidden_width out_width"
_ARRAYS = "chosen gates x first second hidden"


class _Problem(ctypes.Structure):
    _fields_ = fields(_INT, _SIZES) + fields(_POINTER, _ARRAYS)


class RelativeTerms(NamedTuple):
    """What Funnel adds to the scores, already scaled. `nn.relative` has their meaning."""

    by_distance: Tensor  # [batch, heads, queries, size]
    table: Tensor  # [heads, ratio × queries + keys, size]
    by_type: Tensor  # [batch, heads, queries, 2]
    differ: Tensor | None  # [batch, queries, keys]
    ratio: int
    apart: int


class Kernel:
    """One build of the library. It has the interface of `portable`, for float32 on a CPU."""

    def __init__(self, instructions: str) -> None:
        spec = importlib.util.find_spec(f"loopfold.kernels.cpu._native_{instructions}")
        if spec is None or spec.origin is None:
            raise FileNotFoundError("it was not built; reinstall loopfold with a C++ compiler")
        self.instructions = instructions
        self._library = library = ctypes.CDLL(spec.origin)
        problem = ctypes.POINTER(_Problem)
        library.experts_forward.argtypes = [problem, _POINTER]
        library.experts_backward.argtypes = [problem, *[_POINTER] * 6, _BOOL]
        operand = _POINTER, _BOOL
        library.dense_product.argtypes = [*[_INT] * 4, *operand, *operand, _POINTER, _POINTER]
        library.causal_attention.argtypes = [*[_INT] * 5, *[_POINTER] * 7]
        library.full_attention.argtypes = [*[_INT] * 9, *[_POINTER] * 9]
        library.row_norm.argtypes = [_INT, ctypes.POINTER(structs.RowNorm), *[_POINTER] * 4]
        library.convolve.argtypes = [*[_INT] * 5, *[_POINTER] * 5]
        library.squared_relu.argtypes = [_INT, _INT, *[_POINTER] * 3]
        library.row_log_sum_exp.argtypes = [*[_INT] * 3, _POINTER, _POINTER]
        library.entropy_gradient.argtypes = [*[_INT] * 3, *[_POINTER] * 4, ctypes.c_float]
        library.gelu_tanh.argtypes = [_INT, _INT, _POINTER]
        library.few_product.argtypes = [
            _INT,
            _INT,
            ctypes.POINTER(structs.Dense),
            _POINTER,
            _POINTER,
        ]
        library.copy_as_bf16.argtypes, library.copy_as_bf16.restype = (
            [_INT, _INT, _POINTER, _POINTER],
            _BOOL,
        )
        library.turn.argtypes, library.turn.restype = [_INT, _POINTER, _POINTER], ctypes.c_float
        visit = map(ctypes.POINTER, (structs.BlockStruct, structs.Place))
        library.visit_block.argtypes = [_INT, *visit, _POINTER, _POINTER]

    def forward(self, given: Operands, y: Tensor) -> None:
        self._library.experts_forward(self._problem(given, y), y.data_ptr())

    def backward(self, given: Operands, grad_y: Tensor, grads: Gradients, add: bool) -> None:
        arrays = grad_y, *grads, torch.empty_like(given.hidden)
        self._library.experts_backward(self._problem(given, grad_y), *map(address, arrays), add)

    def matmul(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        bias = None if bias is None else bias.to(a.dtype).expand(b.shape[1]).contiguous()
        a, b = (m if m.T.is_contiguous() else m.contiguous() for m in (a, b))
        c = a.new_empty(len(a), b.shape[1])
        self._library.dense_product(
            *(torch.get_num_threads(), *c.shape, len(b)),
            *(a.data_ptr(), not a.is_contiguous(), b.data_ptr(), not b.is_contiguous()),
            *(c.data_ptr(), address(bias)),
        )
        return c

    def attention(self, q: Tensor, k: Tensor, v: Tensor, grad: Tensor | None) -> list[Tensor]:
        """The output or, given its gradient, the gradients of q, k and v."""
        given = [tensor.contiguous() for tensor in (q, k, v, grad) if tensor is not None]
        made = [torch.empty_like(given[0]) for _ in range(1 if grad is None else 3)]
        arrays = [*given, *made, None, None, None][:7]
        self._library.causal_attention(torch.get_num_threads(), *q.shape, *map(address, arrays))
        return made

    def full_attention(
        self, q: Tensor, k: Tensor, v: Tensor, seen: Tensor, terms: RelativeTerms | None = None
    ) -> Tensor:
        """Of [batch, heads, sequence, size], over the keys that are `seen` [batch or 1, keys]."""
        q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        out, seen = torch.empty_like(q), seen.expand(k.shape[:2]).contiguous()
        sizes, more = [0, 0, 0], [None] * 4
        if terms is not None:
            table = terms.table if terms.table[0].is_contiguous() else terms.table.contiguous()
            by_distance, by_type = (x.transpose(1, 2).contiguous() for x in terms[:3:2])
            differ = None if terms.differ is None else terms.differ.contiguous()
            sizes = [terms.ratio, terms.apart, table.stride(0)]
            more = [by_distance, table, by_type, differ]  # type: ignore[list-item]
        arrays = map(address, (q, k, v, out, seen, *more))
        self._library.full_attention(torch.get_num_threads(), *q.shape, k.shape[1], *sizes, *arrays)
        return out.transpose(1, 2)

    def norm(
        self, norm: structs.RowNorm, x: Any, grad: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The output or, given its gradient, the gradients of the contiguous x and the weight."""
        grad = None if grad is None else grad.contiguous()
        made = torch.empty_like(x), x.new_empty(norm.width) if norm.weight else None
        self._library.row_norm(torch.get_num_threads(), norm, *map(address, (x, grad, *made)))
        return made

    def convolve(self, x: Tensor, taps: Tensor, grad: Tensor | None) -> tuple[Tensor, Tensor]:
        """The same two ways, with the taps for the weight."""
        given = [None if tensor is None else tensor.contiguous() for tensor in (x, taps, grad)]
        made, sizes = (x.new_empty(x.shape), taps.new_empty(taps.shape)), (*x.shape, len(taps))
        self._library.convolve(torch.get_num_threads(), *sizes, *map(address, (*given, *made)))
        return made

    def squared_relu(self, x: Tensor, grad: Tensor | None) -> Tensor:
        x, grad = x.contiguous(), None if grad is None else grad.contiguous()
        out = torch.empty_like(x)
        self._library.squared_relu(
            torch.get_num_threads(), x.numel(), *map(address, (x, grad, out))
        )
        return out

    def log_sum_exp(self, x: Tensor) -> Tensor:
        x, totals = x.contiguous(), x.new_empty(len(x))
        self._library.row_log_sum_exp(torch.get_num_threads(), *x.shape, *map(address, (x, totals)))
        return totals

    def entropy_gradient(self, x: Tensor, totals: Tensor, targets: Tensor, scale: float) -> Tensor:
        arrays = x.contiguous(), totals, targets.contiguous(), x.new_empty(x.shape)
        threads = torch.get_num_threads()
        self._library.entropy_gradient(threads, *x.shape, *map(address, arrays), scale)
        return arrays[-1]

    def gelu_tanh_(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        self._library.gelu_tanh(torch.get_num_threads(), x.numel(), x.data_ptr())
        return x

    def few_product(self, layer: structs.Dense, x: Tensor) -> Tensor:
        require(x.shape[-1] == layer.inputs, f"a layer of {layer.inputs} inputs got {x.shape[-1]}")
        x, y = x.contiguous(), x.new_empty((*x.shape[:-1], layer.outputs))
        rows = x.numel() // layer.inputs
        self._library.few_product(torch.get_num_threads(), rows, layer, x.data_ptr(), y.data_ptr())
        return y

    def bf16_copy(self, weight: Tensor) -> Tensor | None:
        """A contiguous float32 tensor as bfloat16, if that loses nothing."""
        copy, threads = torch.empty_like(weight, dtype=torch.bfloat16), torch.get_num_threads()
        exact = self._library.copy_as_bf16(
            threads, weight.numel(), weight.data_ptr(), copy.data_ptr()
        )
        return copy if exact else None

    def turn(self, a: Tensor, b: Tensor) -> float:
        """`nn.exits.turn`, of one state."""
        a, b = a.contiguous(), b.contiguous()
        return self._library.turn(min(a.numel(), b.numel()), a.data_ptr(), b.data_ptr())

    def visit_block(self, block: structs.BlockStruct, place: structs.Place, x: Tensor) -> Tensor:
        require(x.shape[2] == block.width, f"a block of width {block.width} got {x.shape[2]}")
        x = x.contiguous()
        y = torch.empty_like(x)
        self._library.visit_block(torch.get_num_threads(), block, place, x.data_ptr(), y.data_ptr())
        return y

    @staticmethod
    def _problem(given: Operands, y: Tensor) -> _Problem:
        x, chosen, gates, first, second, hidden = given
        numbers = chosen.numpy()  # the library would follow a bad index into other memory
        require(0 <= numbers.min() <= numbers.max() < len(first), "a chosen expert does not exist")
        return _Problem(
            *(torch.get_num_threads(), len(chosen), len(first), len(x), len(y)),
            *(x.shape[1], hidden.shape[1], y.shape[1]),
            *map(address, (chosen, gates, x, first, second, hidden)),
        )


def may_take(*tensors: Tensor) -> bool:
    """Whether a native stand-in for one of torch's own operators would go unnoticed here."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.is_autocast_enabled("cpu")
    ) and all(
        # A subclass, such as a fake tensor, may have no memory to point to.
        type(tensor) in _PLAIN and tensor.is_cpu and tensor.dtype == torch.float32
        for tensor in tensors
    )


def vectorised(*tensors: Tensor) -> "Kernel | None":
    """The kernel, if it may take these tensors and has the vector instructions to beat torch."""
    found = kernel() if may_take(*tensors) and tensors[0].numel() else None
    return found if found and found.instructions != "plain" else None


def for_inference(*tensors: Tensor) -> "Kernel | None":
    """The same, if no gradient will be asked of it."""
    watched = torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack()  # by a FLOP counter
    return None if watched else vectorised(*tensors)


def supported() -> tuple[str, ...]:
    """The builds that this processor can run, fastest first."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return INSTRUCTIONS[INSTRUCTIONS.index(capability) if capability in INSTRUCTIONS else -1 :]


@functools.cache
def kernel() -> Kernel | None:
    """The fastest build that loads and is right, or None, which is said once."""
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
    """Compares its routines with torch, on shapes that fill no vector evenly."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        drawn = torch.arange(23 * 83, dtype=torch.float32, device="cpu").square().sin().view(23, 83)
        x = drawn[:, :42].reshape(1, 23, 2, 21)
        h = x.transpose(1, 2)
        found = [*candidate.attention(x, x, x, None)]
        expected = [F.scaled_dot_product_attention(h, h, h, is_causal=True).transpose(1, 2)]
        found += [candidate.full_attention(h, h, h, x[:, :, 0, 0] < 2), candidate.gelu_tanh_(3 * x)]
        expected += [F.scaled_dot_product_attention(h, h, h), F.gelu(3 * x, approximate="tanh")]
        rows, weight = drawn[:5], drawn.cos().bfloat16()
        found += [candidate.few_product(structs.Dense.of(weight, None), rows)]
        expected += [rows @ weight.float().T]
        found += [
            candidate.norm(structs.RowNorm.of(1e-6, drawn, drawn[0], None, None), drawn, None)[0]
        ]
        found += [candidate.squared_relu(drawn, None), candidate.log_sum_exp(drawn)]
        expected += [F.rms_norm(drawn, (83,), drawn[0], 1e-6)]
        expected += [drawn.relu().square(), drawn.logsumexp(1)]
        return agree(found, expected) and experts_agree(candidate)
