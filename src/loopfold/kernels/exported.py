"""The expert product for an exported graph, in which no shape may depend on a value."""

import torch
from torch import Tensor

from loopfold.kernels.reference import activated, by_every_expert


def expert_product(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Tensor | None, rows: int
) -> Tensor:
    """Takes the arguments of `experts.expert_product`, with `chosen` as [..., active].

    Each expert's routes fill whole tiles, each the size of an expert's mean share. There are then
    at most two tiles for each expert, so it does twice the arithmetic that it needs to.
    """
    experts, routes, device = first.shape[0], chosen.numel(), x.device
    if experts <= 2 * chosen.shape[-1]:
        return by_every_expert(x, chosen, gates, first, second, rows)
    numbers = torch.arange(2 * experts, device=device)
    sources = torch.arange(x.shape[0], device=device)[:, None] + 0 * chosen.reshape(x.shape[0], -1)
    size, chosen = (routes + experts - 1) // experts, chosen.flatten()
    so_far = (chosen == numbers[:experts, None]).int().cumsum(1, dtype=torch.int32)
    tiles = (so_far[:, -1] + (size - 1)) // size
    ends = tiles.cumsum(0)
    owners = (numbers >= ends[:, None]).sum(0).clamp_max(experts - 1)
    slots = (ends - tiles)[chosen] * size + so_far.gather(0, chosen[None])[0] - 1
    filled = chosen.new_zeros(2 * experts * size).scatter(0, slots, sources.flatten())
    results = x.index_select(0, filled).view(2 * experts, size, -1) @ first.index_select(0, owners)
    if second is not None:
        results = activated(results, second) @ second.index_select(0, owners)
    routed = results.flatten(0, 1).index_select(0, slots) * gates.reshape(-1, 1)
    return routed.view(rows, -1, routed.shape[1]).sum(1)
