"""Muon (Jordan et al., 2024), and the choice of an optimiser for each weight.

torch's own Muon takes no stacks of matrices, which is what experts are.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from loopfold.config.recipe import Recipe
from loopfold.errors import require, require_range
from loopfold.nn.block import Block
from loopfold.training.distributed.shards import is_sharded, local, own_shard, whole
from loopfold.training.objective import Objective

MOMENTUM = 0.95
# Each quintic pushes the singular values towards 1. These five lift those above 0.002 of the norm.
_QUINTICS = ((3.4445, -4.7750, 2.0315),) * 5
# These three lift those above 0.01. Each is the minimax on the range that the last leaves.
_QUICK = (8.0172, -22.9410, 16.6113), (3.6119, -2.6521, 0.5123), (2.6610, -1.9451, 0.4357)
_STACK_ELEMENTS = 1 << 22


def orthogonalise(x: Tensor, quick: bool = False) -> Tensor:
    """Runs the Newton-Schulz iteration on x [matrices, rows, columns], with rows ≤ columns."""
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1e-12)
    for a, b, c in _QUICK if quick else _QUINTICS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """An optimiser that moves each matrix, and each of a stack, by its orthogonalised momentum.

    Steps are scaled to the size of AdamW's (Liu et al., 2025), so `lr` and `weight_decay` are as in
    AdamW. `params` have two or three dimensions. The orthogonalisation runs in `dtype`, and with
    `quick_experts` it takes three iterations for a stack, in place of five.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = Recipe.learning_rate,
        weight_decay: float = Recipe.weight_decay,
        dtype: torch.dtype = torch.float32,
        quick_experts: bool = Recipe.quick_experts,
    ) -> None:
        require_range("lr", lr, 0)
        require_range("weight_decay", weight_decay, 0)
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype  # of the iteration, which needs little precision
        self.quick_experts = quick_experts
        self.found_inf: Tensor | None = None  # a scalar; where it is 1, a step changes nothing

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for weight in param_group["params"]:
            require(
                weight.ndim in (2, 3),
                "Muon takes matrices and stacks of them; give the weight of shape "
                f"{list(weight.shape)} to another optimiser",
            )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        self._step()
        return loss

    @torch.no_grad()
    def _step(self) -> None:
        for group in self.param_groups:
            is_taken = (
                group["params"][0].new_ones(()) if self.found_inf is None else 1 - self.found_inf
            )
            rate, gradient_share = group["lr"] * is_taken, (1 - MOMENTUM) * is_taken
            kept = 1 - rate * group["weight_decay"] if group["weight_decay"] else None
            for weights in _stacks(w for w in group["params"] if w.grad is not None):
                directions = [_wide(self._direction(weight, gradient_share)) for weight in weights]
                stack = orthogonalise(
                    torch.cat(directions), self.quick_experts and weights[0].ndim == 3
                )
                updates = stack.split([len(d) for d in directions])
                for weight, update in zip(weights, updates, strict=True):
                    _move(weight, update, rate, kept)

    def _direction(self, weight: Tensor, gradient_share: Tensor) -> Tensor:
        state, grad = self.state[weight], weight.grad
        assert grad is not None
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        # A skipped step gives the gradient no weight, but NaN times zero is NaN.
        local(state["momentum"]).lerp_(
            local(grad).nan_to_num_(0, 0, 0), gradient_share.to(grad.dtype)
        )
        ahead = grad.lerp(state["momentum"], MOMENTUM).to(self.dtype)  # Nesterov's
        # A shard of experts holds whole matrices, and a shard of one matrix only some rows.
        return whole(ahead) if weight.ndim == 2 else local(ahead)


def _move(weight: Tensor, update: Tensor, rate: Tensor, kept: Tensor | None) -> None:
    """Applies an update that is shaped as by `_wide`. Weight decay leaves the share `kept`."""
    size = 0.2 * update.shape[-1] ** 0.5
    update = update.mT if weight.shape[-2] > weight.shape[-1] else update
    if weight.ndim == 2:
        update = own_shard(update[0]) if is_sharded(weight) else update[0]
    if kept is not None:
        local(weight).mul_(kept)
    local(weight).addcmul_(update, rate, value=-size)


def _wide(x: Tensor) -> Tensor:
    """Returns a view as [matrices, rows, columns], with rows ≤ columns."""
    x = x[None] if x.ndim == 2 else x
    return x.mT if x.shape[1] > x.shape[2] else x


def _stacks(weights: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    """Groups small weights of one shape, to iterate on them together."""
    open_stacks: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)
    for weight in weights:
        shape = (weight.ndim, *sorted(weight.shape[-2:]))
        open_stacks[shape].append(weight)
        if sum(w.numel() for w in open_stacks[shape]) >= _STACK_ELEMENTS:
            yield open_stacks.pop(shape)
    yield from open_stacks.values()


HONOURS_FOUND_INF = ("cpu", "cuda")  # on MPS, fused AdamW ignores it before torch 2.13


def build_optimizers(module: Objective, recipe: Recipe, muon_dtype: torch.dtype) -> list[Optimizer]:
    """Returns AdamW, and Muon for the blocks' matrices except routers and convolution taps."""
    matrices = [
        weight
        for block in module.modules()
        if isinstance(block, Block) and recipe.optimizer == "muon"
        for name, weight in block.named_parameters()
        if weight.ndim in (2, 3) and weight.requires_grad and not re.search("router|taps", name)
    ]
    for_muon = set(matrices)
    rest = [w for w in module.parameters() if w.requires_grad and w not in for_muon]
    rate, decay, (first, second) = recipe.learning_rate, recipe.weight_decay, recipe.betas
    multipliers = module.lr_multipliers()
    adamw = torch.optim.AdamW(
        _groups(rest, multipliers), rate, (first, second), recipe.epsilon, decay, fused=True
    )
    if not matrices:
        return [adamw]
    return [
        adamw,
        Muon(_groups(matrices, multipliers), rate, decay, muon_dtype, recipe.quick_experts),
    ]


def _groups(weights: Sequence[Tensor], multipliers: dict[Tensor, float]) -> list[dict[str, Any]]:
    by_factor: dict[float, list[Tensor]] = {}
    for weight in weights:
        by_factor.setdefault(multipliers.get(weight, 1.0), []).append(weight)
    return [{"params": group, "share": factor} for factor, group in by_factor.items()]


def step_unless(skipped: Tensor, optimizer: Optimizer, rate: Tensor) -> None:
    """Steps at this rate without reading the device. If `skipped` is 1, nothing changes."""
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
