"""The expert product for an exported graph, in which no shape may depend on a value."""

from functools import reduce

import torch
from torch import Tensor

from loopfold.kernels.operators import is_exporting
from loopfold.kernels.reference import activated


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
