"""One step: accumulate gradients over micro-batches, clip them, and move the weights."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from loopfold.config.recipe import Recipe
from loopfold.errors import require
from loopfold.nn.block import Block
from loopfold.training.hardware import Hardware, has_bfloat16, out_of_memory
from loopfold.training.muon import Muon
from loopfold.training.objective import Objective
from loopfold.training.parallel import parallel
from loopfold.training.shards import local
from loopfold.training.team import lost_members, team


@dataclass(frozen=True)
class StepResult:
    loss: float
    count: int
    grad_norm: float
    learning_rate: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Updater:
    def __init__(
        self, objective: Objective, recipe: Recipe, hardware: Hardware, micro_batch: int
    ) -> None:
        supply, processes = objective.distinct_rows, team().size
        require(
            processes == 1 or supply is None or supply >= recipe.batch_size,
            f"the data makes only {supply} rows, and {processes} processes need "
            f"{recipe.batch_size} different ones for a step; give more data, or use fewer "
            "processes and a smaller --batch-size",
        )
        self.objective, self.recipe, self.hardware = objective, recipe, hardware
        self.rows = team().share(recipe.batch_size)
        self.micro_batch = team().leads_own(micro_batch)
        with lost_members(), out_of_memory(hardware.device, rows=1):
            self.parallel = parallel(objective.to(hardware.device), hardware)
        self.weights = [weight for weight in objective.parameters() if weight.requires_grad]
        self.optimizers = _optimizers(objective, recipe, hardware.device)

    def gradients(self, step: int) -> tuple[float, int]:
        """Leaves the team's mean in `.grad`, and returns this process's loss and count."""
        total, count = torch.zeros((), device=self.hardware.device), 0
        for first in range(0, len(self.rows), self.micro_batch):
            rows = self.rows[first : first + self.micro_batch]
            with self.parallel.micro_batch(is_last=rows.stop == self.rows.stop):
                with self.hardware.autocast():
                    batch = self.objective.batch(step, rows)
                    trained, loss, over = self.parallel.root(partial(self._losses, batch))
                trained.backward()
            total, count = total + loss, count + over
        self.objective.adjust_gradients()
        return float(total), count

    def _losses(self, batch: Any) -> tuple[Tensor, Tensor, int]:
        loss = self.objective(batch)
        return loss.total + loss.penalty, loss.total.detach(), loss.count

    def step(self, step: int, learning_rate: float) -> StepResult:
        """Leaves the weights as they were if the result is not finite."""
        own = self.gradients(step)
        grads = [local(weight.grad) for weight in self.weights if weight.grad is not None]
        is_counted = self.hardware.shard or team().leads  # copies are counted once
        squares = float(nn.utils.get_total_norm(grads)) ** 2 if is_counted else 0.0
        total, count, squares = team().sums(*own, squares)
        # Dividing once, by the whole count, makes the cut into micro-batches immaterial.
        scale = team().size / count
        result = StepResult(total / count, int(count), squares**0.5 * scale, learning_rate)
        if result.finite:
            excess = result.grad_norm / self.recipe.clip if self.recipe.clip else 1
            torch._foreach_mul_(grads, scale / max(1, excess))
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * group["share"]
                optimizer.step()
        self.objective.zero_grad()
        return result

    def state_dict(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"objective": self.objective.state_dict(), "optimizers": optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.objective.load_state_dict(state["objective"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def _optimizers(
    module: Objective, recipe: Recipe, device: torch.device
) -> list[torch.optim.Optimizer]:
    """Muon takes the blocks' matrices. Embeddings, heads, norms, routers and taps are AdamW's."""
    matrices = [
        weight
        for block in module.modules()
        if isinstance(block, Block) and recipe.optimizer == "muon"
        for name, weight in block.named_parameters()
        if weight.ndim >= 2 and weight.requires_grad and not re.search("router|taps", name)
    ]
    taken = set(matrices)
    rest = [w for w in module.parameters() if w.requires_grad and w not in taken]
    rate, decay, (first, second) = recipe.learning_rate, recipe.weight_decay, recipe.betas
    shares = module.rate_shares()
    adamw = torch.optim.AdamW(
        _groups(rest, shares), rate, (first, second), recipe.epsilon, decay, fused=True
    )
    dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
    return [adamw, Muon(_groups(matrices, shares), rate, decay, dtype)] if matrices else [adamw]


def _groups(weights: Sequence[Tensor], shares: dict[Tensor, float]) -> list[dict[str, Any]]:
    by_share: dict[float, list[Tensor]] = {}
    for weight in weights:
        by_share.setdefault(shares.get(weight, 1.0), []).append(weight)
    return [{"params": group, "share": share} for share, group in by_share.items()]
