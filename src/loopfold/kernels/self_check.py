"""What a fast expert path must pass before its first use."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from loopfold.kernels import portable
from loopfold.kernels.portable import Gradients, Operands

CPU = torch.device("cpu")
ROWS, WIDTH, HIDDEN, OUT, EXPERTS = 150, 70, 19, 131, 5  # none fills a vector or a tile evenly


def agree(found: Iterable[Tensor], expected: Iterable[Tensor], tolerance: float = 1e-2) -> bool:
    return all(
        bool((ours.to(theirs) - theirs).abs().max() <= tolerance * theirs.abs().max())
        for ours, theirs in zip(found, expected, strict=True)
    )


def experts_agree(
    path: Any, device: torch.device = CPU, dtype: torch.dtype = torch.float32
) -> bool:
    """With the portable path in float32 on the CPU, forward and backward."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return all(
            agree(
                _results(path, layers, device, dtype),
                _results(portable, layers, CPU, torch.float32),
                3e-2 if dtype == torch.bfloat16 else 1e-2,
            )
            for layers in (1, 2)
        )


def _results(path: Any, layers: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)  # leaves the caller's random state alone

    def drawn(*shape: int) -> Tensor:
        """In quarters, which every precision holds exactly, so that no ReLU turns on rounding."""
        return (torch.randint(-4, 5, shape, generator=generator, device=CPU) / 4).to(device, dtype)

    routes = 2 * ROWS
    chosen = torch.randint(EXPERTS - 1, (routes,), generator=generator, device=CPU).to(device)
    x, gates, y, grad_y = drawn(ROWS, WIDTH), drawn(routes), drawn(ROWS, OUT), drawn(ROWS, OUT)
    first = drawn(EXPERTS, WIDTH, HIDDEN if layers == 2 else OUT)
    second = drawn(EXPERTS, HIDDEN, OUT) if layers == 2 else None
    given = Operands(x, chosen, gates, first, second, drawn(routes, HIDDEN * (layers == 2)))
    grads = Gradients(x.clone(), gates.clone(), first.clone(), None)
    grads = grads._replace(second=None if second is None else second.clone())
    path.forward(given, y)
    path.backward(given, grad_y, grads, add=False)
    return [y, *(grad for grad in grads if grad is not None)]
