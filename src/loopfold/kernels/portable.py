"""The expert product in plain PyTorch for any device, and the check of a fast path against it.

Routes are sorted once and each expert is a matrix product. The backward pass is written out,
because autograd would keep a copy of the input for every route.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.kernels.operators import Function
from loopfold.kernels.reference import activated, is_gated

# The self-check's inputs.
CPU = torch.device("cpu")
ROWS, EXPERTS = 70, 3  # the last expert is never chosen
RAGGED, ALIGNED = (70, 19, 131), (64, 32, 64)  # widths: multiples of a SIMD vector, or not


class Operands(NamedTuple):
    """The inputs of an expert product, all contiguous. A route is one choice of an expert."""

    x: Tensor  # [in rows, in]
    chosen: Tensor  # [routes]
    gates: Tensor  # [routes]
    first: Tensor  # [experts, in, hidden or out]
    second: Tensor | None  # [experts, hidden, out]
    # [routes, hidden or 0] sorted by expert; the forward pass fills it. For gated experts it is
    # thrice as wide: the two halves of the first product, and then their activation.
    hidden: Tensor

    @classmethod
    def of(cls, *tensors: Any) -> "Operands":
        return cls._make(None if tensor is None else tensor.contiguous() for tensor in tensors)


class Gradients(NamedTuple):
    """The buffers that a backward pass fills."""

    x: Tensor
    gates: Tensor
    first: Tensor
    second: Tensor | None


def _by_expert(given: Operands, rows: int) -> Iterator[tuple[int, Tensor, Tensor, Tensor, Tensor]]:
    """Yields each busy expert with its routes, their input and output rows, and its hidden rows."""
    order = given.chosen.argsort(stable=True)
    counts = given.chosen.bincount(minlength=len(given.first)).tolist()
    columns = order, order // (len(order) // len(given.x)), order // (len(order) // rows)
    groups = zip(*(column.split(counts) for column in (*columns, given.hidden)), strict=True)
    for expert, (routes, sources, targets, hidden) in enumerate(groups):
        if len(routes):
            yield expert, routes, sources, targets, hidden


def _accumulator(like: Tensor) -> Tensor:
    """Returns zeros for a sum over experts, in at least single precision."""
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))


def forward(given: Operands, y: Tensor) -> None:
    """Writes the expert product into y, and fills `given.hidden` for the backward pass."""
    total = _accumulator(y)
    for expert, routes, sources, targets, hidden in _by_expert(given, len(y)):
        inputs, last = given.x.index_select(0, sources), given.first[expert]
        if given.second is not None and is_gated(given.first, given.second):
            halves, last = inputs @ last, given.second[expert]
            inputs = activated(halves, given.second)
            torch.cat([halves, inputs], 1, out=hidden)
        elif given.second is not None:
            inputs, last = torch.mm(inputs, last, out=hidden).relu_(), given.second[expert]
        outputs = (inputs * given.gates[routes, None]) @ last
        total.index_add_(0, targets, outputs.to(total.dtype))
    y.copy_(total)


def _before_activation(grad: Tensor, hidden: Tensor) -> Tensor:
    if grad.shape == hidden.shape:
        return grad.mul_(hidden > 0)
    gate, up, _ = hidden.chunk(3, 1)
    return torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)], 1)


def backward(given: Operands, grad_y: Tensor, grads: Gradients, add: bool) -> None:
    """Fills `grads`. With `add`, the weights' gradients are added to what it holds."""
    for grad in (grads.first, grads.second):
        if grad is not None and not add:
            grad.zero_()
    last = given.first if given.second is None else given.second
    grad_last = grads.first if grads.second is None else grads.second
    total = _accumulator(given.x)
    for expert, routes, sources, targets, hidden in _by_expert(given, len(grad_y)):
        x, gates = given.x.index_select(0, sources), given.gates[routes, None]
        inputs = x if given.second is None else hidden[:, -last.shape[1] :]
        grad_outputs = grad_y.index_select(0, targets)
        grad_last[expert].addmm_((inputs * gates).T, grad_outputs)
        grad_inputs = grad_outputs @ last[expert].T
        grads.gates[routes] = (grad_inputs * inputs).sum(1)
        grad_inputs *= gates
        if given.second is not None:
            grad_inputs = _before_activation(grad_inputs, hidden)
            grads.first[expert].addmm_(x.T, grad_inputs)
            grad_inputs = grad_inputs @ given.first[expert].T
        total.index_add_(0, sources, grad_inputs.to(total.dtype))
    grads.x.copy_(total)


def agree(found: Iterable[Tensor], expected: Iterable[Tensor], tolerance: float = 1e-2) -> bool:
    """Whether each tensor is close to the expected one, relative to that one's largest value."""
    return all(
        bool((ours.to(theirs) - theirs).abs().max() <= tolerance * theirs.abs().max())
        for ours, theirs in zip(found, expected, strict=True)
    )


def experts_agree(fast_forward: Function, fast_backward: Function) -> bool:
    """Whether a fast path gives the results of `forward` and `backward`."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return all(
            agree(_results(fast_forward, fast_backward, *case), _results(forward, backward, *case))
            for case in ((1, False), (2, False), (2, True), (3, False))
        )


def _results(forward: Function, backward: Function, layers: int, aligned: bool) -> list[Tensor]:
    """Runs a path on fixed inputs. A gated expert counts as three layers."""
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
    forward(given, y)
    backward(given, grad_y, grads, add=aligned)
    return [y, *(grad for grad in grads if grad is not None)]
