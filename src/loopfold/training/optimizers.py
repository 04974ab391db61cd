"""Which optimiser trains which weight, and a step of them all that reads nothing back."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from loopfold.config.recipe import Recipe
from loopfold.nn.block import Block
from loopfold.training.muon import Muon
from loopfold.training.objective import Objective

HONOURS_FOUND_INF = ("cpu", "cuda")  # on MPS, fused AdamW ignores it before torch 2.13


def build_optimizers(module: Objective, recipe: Recipe, muon_dtype: torch.dtype) -> list[Optimizer]:
    """Muon takes the blocks' matrices. Embeddings, heads, norms, routers and taps are AdamW's."""
    matrices = [
        weight
        for block in module.modules()
        if isinstance(block, Block) and recipe.optimizer == "muon"
        for name, weight in block.named_parameters()
        if weight.ndim in (2, 3) and weight.requires_grad and not re.search("router|taps", name)
    ]
    taken = set(matrices)
    rest = [w for w in module.parameters() if w.requires_grad and w not in taken]
    rate, decay, (first, second) = recipe.learning_rate, recipe.weight_decay, recipe.betas
    shares = module.rate_shares()
    adamw = torch.optim.AdamW(
        _groups(rest, shares), rate, (first, second), recipe.epsilon, decay, fused=True
    )
    if not matrices:
        return [adamw]
    return [adamw, Muon(_groups(matrices, shares), rate, decay, muon_dtype, recipe.quick_experts)]


def _groups(weights: Sequence[Tensor], shares: dict[Tensor, float]) -> list[dict[str, Any]]:
    by_share: dict[float, list[Tensor]] = {}
    for weight in weights:
        by_share.setdefault(shares.get(weight, 1.0), []).append(weight)
    return [{"params": group, "share": share} for share, group in by_share.items()]


def step_unless(skipped: Tensor, optimizer: Optimizer, rate: Tensor) -> None:
    """Where the scalar `skipped` is 1, neither the weights nor the optimiser's state change."""
    if skipped.device.type not in HONOURS_FOUND_INF and skipped:
        return
    stored = optimizer.param_groups  # which stay plain numbers, for the checkpoint
    capturable = rate.is_cuda and torch.cuda.is_current_stream_capturing()
    optimizer.param_groups = [
        group | {"lr": rate * group["share"], "capturable": capturable} for group in stored
    ]
    vars(optimizer)["found_inf"] = skipped  # as torch's own GradScaler tells it
    try:
        optimizer.step()
    finally:
        optimizer.param_groups = stored
