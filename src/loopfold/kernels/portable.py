"""The expert product in plain PyTorch, for any device and precision.

Routes are sorted once and each expert is a matrix product. The backward pass is written out,
because autograd would keep a copy of the input for every route.

The expert product for an exported graph, in which no shape may depend on a value.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.kernels.operators import is_exporting
from loopfold.kernels.reference import activated, is_gated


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
    """Sums over experts are made in at least single precision."""
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))


def forward(given: Operands, y: Tensor) -> None:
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
    """With `add`, the weights' gradients are added to what `grads` holds."""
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


def short_sum(x: Tensor, dim: int) -> Tensor:
    """Along an axis of fixed size. In ONNX Runtime a reduction's order depends on the batch."""
    return reduce(torch.add, x.unbind(dim)) if is_exporting() else x.sum(dim)


def expert_product(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Tensor | None, rows: int
) -> Tensor:
    """Takes the arguments of `experts.expert_product`, with `chosen` as [..., active].

    Each expert's routes fill whole tiles, each the size of an expert's mean share. There are then
    at most two tiles for each expert, so it does twice the arithmetic that it needs to.
    """
    experts, routes, device = first.shape[0], chosen.numel(), x.device
    sources = torch.arange(x.shape[0], device=device)[:, None] + 0 * chosen.reshape(x.shape[0], -1)
    # No product has a single row, for which ONNX Runtime has a kernel whose last bits differ.
    if experts <= 2 * chosen.shape[-1]:  # every expert runs on every row
        tiles = torch.cat([x, x[:1]])
        slots = chosen.flatten() * tiles.shape[0] + sources.flatten()
        return _gathered(tiles, first, second, slots, gates, rows)
    numbers = torch.arange(2 * experts, device=device)
    size, chosen = torch.sym_max((routes + experts - 1) // experts, 2), chosen.flatten()
    so_far = (chosen == numbers[:experts, None]).int().cumsum(1, dtype=torch.int32)
    tiles = (so_far[:, -1] + (size - 1)) // size
    ends = tiles.cumsum(0)
    owners = (numbers >= ends[:, None]).sum(0).clamp_max(experts - 1)
    slots = (ends - tiles)[chosen] * size + so_far.gather(0, chosen[None])[0] - 1
    filled = chosen.new_zeros(2 * experts * size).scatter(0, slots, sources.flatten())
    tiles = x.index_select(0, filled).view(2 * experts, size, -1)
    second = None if second is None else second.index_select(0, owners)
    return _gathered(tiles, first.index_select(0, owners), second, slots, gates, rows)


def _gathered(
    tiles: Tensor, first: Tensor, second: Tensor | None, slots: Tensor, gates: Tensor, rows: int
) -> Tensor:
    """Runs the experts, and sums the gated results that are in `slots`."""
    results = tiles @ first
    if second is not None:
        results = activated(results, second) @ second
    routed = results.flatten(0, 1).index_select(0, slots) * gates.reshape(-1, 1)
    return routed.view(rows, -1, routed.shape[1]).sum(1)
