"""The expert product in its simplest form. It is slow, and every fast path must equal it."""

import torch
from torch import Tensor


def expert_product(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Tensor | None, rows: int
) -> Tensor:
    """Takes the arguments of `experts.expert_product`."""
    chosen = chosen.flatten()
    inputs = x.repeat_interleave(len(chosen) // len(x), dim=0)  # [routes, in]
    outputs = torch.einsum("ri,rio->ro", inputs, first[chosen])
    if second is not None:
        outputs = torch.einsum("rf,rfo->ro", outputs.relu(), second[chosen])
    return (outputs * gates.reshape(-1, 1)).unflatten(0, (rows, -1)).sum(1)
