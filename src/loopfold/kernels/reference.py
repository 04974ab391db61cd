"""The expert product as a few differentiable operators, which every fast path must equal.

Each form takes the arguments of `experts.expert_product`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def is_gated(first: Tensor, second: Tensor | None) -> bool:
    """Whether the experts are SwiGLUs, whose first matrix has a gate half and an up half."""
    return second is not None and first.shape[2] == 2 * second.shape[1]


def activated(hidden: Tensor, second: Tensor) -> Tensor:
    """Applies SwiGLU if `hidden` is twice as wide as `second` reads, and otherwise ReLU."""
    if hidden.shape[-1] == second.shape[1]:
        return hidden.relu()
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate) * up


def expert_product(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Tensor | None, rows: int
) -> Tensor:
    """Defines the expert product, by copying an expert's weights for each route."""
    chosen = chosen.flatten()
    inputs = x.repeat_interleave(len(chosen) // len(x), dim=0)  # [routes, in]
    outputs = torch.einsum("ri,rio->ro", inputs, first[chosen])
    if second is not None:
        outputs = torch.einsum("rf,rfo->ro", activated(outputs, second), second[chosen])
    return (outputs * gates.reshape(-1, 1)).unflatten(0, (rows, -1)).sum(1)


def by_every_expert(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Tensor | None, rows: int
) -> Tensor:
    """Runs every expert on every row and keeps the chosen results, so no weights are copied."""
    sources = torch.arange(x.shape[0], device=x.device)[:, None]
    places = chosen.reshape(x.shape[0], -1) * x.shape[0] + sources
    return _gathered(x, first, second, places.flatten(), gates, rows)


def for_export(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Tensor | None, rows: int
) -> Tensor:
    """Computes the product in shapes that depend on no value. `chosen` is [..., active].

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
