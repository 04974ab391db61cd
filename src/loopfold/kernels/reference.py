"""The expert product in its simplest forms. They are slow, and every fast path must equal them."""

import torch
import torch.nn.functional as F
from torch import Tensor


def is_gated(first: Tensor, second: Tensor | None) -> bool:
    return second is not None and first.shape[2] == 2 * second.shape[1]


def activated(hidden: Tensor, second: Tensor) -> Tensor:
    """SwiGLU if `hidden` has twice the width that `second` reads, gates first. Otherwise ReLU."""
    if hidden.shape[-1] == second.shape[1]:
        return hidden.relu()
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate) * up


def expert_product(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Tensor | None, rows: int
) -> Tensor:
    """Takes the arguments of `experts.expert_product`."""
    chosen = chosen.flatten()
    inputs = x.repeat_interleave(len(chosen) // len(x), dim=0)  # [routes, in]
    outputs = torch.einsum("ri,rio->ro", inputs, first[chosen])
    if second is not None:
        outputs = torch.einsum("rf,rfo->ro", activated(outputs, second), second[chosen])
    return (outputs * gates.reshape(-1, 1)).unflatten(0, (rows, -1)).sum(1)


def by_every_expert(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Tensor | None, rows: int
) -> Tensor:
    """Every expert runs, and the chosen results are kept. No weights are copied for each route."""
    results = x @ first  # [experts, in rows, out]
    if second is not None:
        results = activated(results, second) @ second
    sources = torch.arange(x.shape[0], device=x.device)[:, None]
    places = chosen.reshape(x.shape[0], -1) * x.shape[0] + sources
    routed = results.flatten(0, 1).index_select(0, places.flatten()) * gates.reshape(-1, 1)
    return routed.view(rows, -1, routed.shape[1]).sum(1)
