"""The check that a fast expert path must pass before its first use."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from loopfold.kernels import portable
from loopfold.kernels.portable import Gradients, Operands

CPU = torch.device("cpu")
ROWS, EXPERTS = 70, 3  # the last expert is never chosen
RAGGED, ALIGNED = (70, 19, 131), (64, 32, 64)  # widths: multiples of a SIMD vector, or not


def agree(found: Iterable[Tensor], expected: Iterable[Tensor], tolerance: float = 1e-2) -> bool:
    return all(
        bool((ours.to(theirs) - theirs).abs().max() <= tolerance * theirs.abs().max())
        for ours, theirs in zip(found, expected, strict=True)
    )


def experts_agree(path: Any) -> bool:
    """Whether `path` gives the results of the portable path, forward and backward."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return all(
            agree(_results(path, layers, aligned), _results(portable, layers, aligned))
            for layers, aligned in ((1, False), (2, False), (2, True), (3, False))
        )


def _results(path: Any, layers: int, aligned: bool) -> list[Tensor]:
    """Three layers are those of a gated expert."""
    generator = torch.Generator().manual_seed(0)  # leaves the caller's random state alone

    def drawn(*shape: int) -> Tensor:
        """Multiples of 1/4 sum exactly, so rounding cannot flip a ReLU."""
        return torch.randint(-4, 5, shape, generator=generator, device=CPU).float() / 4

    routes, (width, hidden, out) = 2 * ROWS, ALIGNED if aligned else RAGGED
    chosen = torch.randint(EXPERTS - 1, (routes,), generator=generator, device=CPU)
    x, gates, y, grad_y = drawn(ROWS, width), drawn(routes), drawn(ROWS, out), drawn(ROWS, out)
    first = drawn(EXPERTS, width, {1: out, 2: hidden, 3: 2 * hidden}[layers])
    second = drawn(EXPERTS, hidden, out) if layers > 1 else None
    activations = drawn(routes, {1: 0, 2: hidden, 3: 3 * hidden}[layers])
    given = Operands(x, chosen, gates, first, second, activations)
    grads = Gradients._make(None if t is None else t.clone() for t in (x, gates, first, second))
    path.forward(given, y)
    path.backward(given, grad_y, grads, add=aligned)
    return [y, *(grad for grad in grads if grad is not None)]
