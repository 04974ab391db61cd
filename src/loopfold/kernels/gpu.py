"""The expert product on a GPU. Every grid's size follows from shapes, so the host never waits."""

import functools
import logging
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from loopfold.errors import first_line
from loopfold.kernels.portable import Gradients, Operands
from loopfold.kernels.self_check import experts_agree

log = logging.getLogger(__name__)

DTYPES = torch.float32, torch.float16, torch.bfloat16
TILE_ROUTES = 64


class _Routes:
    """Sorted by expert, and cut into tiles of one expert each."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        keys, self.order = chosen.int().sort(stable=True)
        numbers = torch.arange(experts + 1, device=keys.device, dtype=keys.dtype)
        self.experts, self.bounds = experts, torch.searchsorted(keys, numbers)
        tiles = (self.bounds.diff() + TILE_ROUTES - 1) // TILE_ROUTES
        ends, most = tiles.cumsum(0), len(keys) // TILE_ROUTES + min(experts, len(keys))
        every = torch.arange(most, device=keys.device)
        self.first_tiles = ends - tiles
        self.tile_experts = torch.searchsorted(ends, every, right=True)

    def share(self, rows: Tensor) -> int:
        return len(self.order) // len(rows)


def _tile(size: int, most: int) -> int:
    return min(most, max(16, 1 << (size - 1).bit_length()))


def _settings(like: Tensor) -> dict[str, Any]:
    """The tiles of float32 are half as deep, to fit the shared memory of any recent GPU."""
    is_exact = like.dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
    return {"precision": "ieee" if is_exact else "tf32", "K": 128 // like.itemsize, "num_stages": 3}


class GPUKernel:
    instructions = "triton"

    def __init__(self) -> None:
        from loopfold.kernels import triton_kernels  # Triton is an extra

        self.kernels: Any = triton_kernels

    def forward(self, given: Operands, y: Tensor) -> None:
        x, chosen, gates, first, second, hidden = given
        routes, total = _Routes(chosen, len(first)), _zeros_for(y)
        shares = routes.share(x), routes.share(y)
        if second is None:
            self._product(routes, x, first, total, shares, gates)
        else:
            self._product(routes, x, first, hidden, (shares[0], 0), None, relu=True)
            self._product(routes, hidden, second, total, (0, shares[1]), gates)
        y.copy_(total)

    def backward(self, given: Operands, grad_y: Tensor, grads: Gradients, add: bool) -> None:
        x, chosen, gates, first, second, hidden = given
        routes = _Routes(chosen, len(first))
        grad_x, grad_gates = _zeros_for(grads.x), _zeros_for(grads.gates)
        of_x, of_y = routes.share(x), routes.share(grad_y)
        if second is None or grads.second is None:
            self._product(routes, grad_y, first.mT, grad_x, (of_y, of_x), gates, x, grad_gates)
            self._weight_gradient(routes, x, grad_y, grads.first, (of_x, of_y), gates, add)
        else:
            inner = torch.empty_like(hidden)
            self._product(
                routes, grad_y, second.mT, inner, (of_y, 0), gates, hidden, grad_gates, relu=True
            )
            self._product(routes, inner, first.mT, grad_x, (0, of_x), None)
            self._weight_gradient(routes, hidden, grad_y, grads.second, (0, of_y), gates, add)
            self._weight_gradient(routes, x, inner, grads.first, (of_x, 0), None, add)
        grads.x.copy_(grad_x)
        grads.gates.copy_(grad_gates)

    def _product(
        self,
        routes: _Routes,
        a: Tensor,
        weights: Tensor,
        out: Tensor,
        shares: tuple[int, int],
        gates: Tensor | None,
        partner: Tensor | None = None,
        grad_gates: Tensor | None = None,
        relu: bool = False,
    ) -> None:
        inner, outer = weights.shape[1:]
        columns = _tile(outer, 128)
        with _device_of(a):
            self.kernels.product[(len(routes.tile_experts) * -(-outer // columns),)](
                *(a, weights, out, gates, partner, grad_gates),
                *(routes.order, routes.bounds, routes.tile_experts, routes.first_tiles),
                *(routes.experts, inner, outer, *weights.stride()[1:], *shares, relu),
                M=TILE_ROUTES,
                N=columns,
                **_settings(a),
            )

    def _weight_gradient(
        self,
        routes: _Routes,
        a: Tensor,
        b: Tensor,
        out: Tensor,
        shares: tuple[int, int],
        gates: Tensor | None,
        add: bool,
    ) -> None:
        experts, inner, outer = out.shape
        rows, columns = _tile(inner, 64), _tile(outer, 128)
        with _device_of(a):
            self.kernels.weight_gradient[(experts * -(-inner // rows) * -(-outer // columns),)](
                *(a, b, out, gates, routes.order, routes.bounds, inner, outer, *shares, add),
                M=rows,
                N=columns,
                **_settings(a),
            )


def _zeros_for(result: Tensor) -> Tensor:
    """Sums over experts are made in float32: in the result itself, if it is of that type."""
    if result.dtype == torch.float32:
        return result.zero_()
    return torch.zeros_like(result, dtype=torch.float32)


def _device_of(tensor: Tensor) -> Any:
    """Triton launches on the current device, wherever the operands are."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


@functools.cache
def kernel(device: torch.device, dtype: torch.dtype) -> GPUKernel | None:
    """None if it cannot run there or is wrong, which is said once."""
    try:
        candidate = GPUKernel()
        if experts_agree(candidate, device, dtype):
            return candidate
        reason = "it gave wrong results in a self-check"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing Triton, an old GPU or a compiler can raise anything
        reason = first_line(error)
    log.warning(
        "Using the slower portable expert path for %s on %s, not the Triton kernel: %s.",
        *(str(dtype).removeprefix("torch."), device, reason),
    )
    return None
