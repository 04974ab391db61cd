"""Runs an objective in one process, copied to several by DDP, or sharded among them by FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from loopfold.config.cost import stage_sharding
from loopfold.hardware import Hardware
from loopfold.nn.block import Block
from loopfold.nn.trunk import Trunk
from loopfold.training.distributed.group import world
from loopfold.training.distributed.shards import local, own_shard
from loopfold.training.objective import Objective

T = TypeVar("T")


class _Root(nn.Module):
    """Runs whatever reads the weights as its `forward`, which the wrappers have hooks on."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class SingleProcess:
    """Runs an objective in one process. Its subclasses average gradients over several."""

    def __init__(self, objective: Objective) -> None:
        self.root: nn.Module = _Root(objective)

    def forward(self, work: Callable[[], T]) -> T:
        """Runs a forward pass where DDP's or FSDP's hooks see it."""
        return self.root(work)

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        """Returns the context for a micro-batch's forward and backward passes."""
        return nullcontext()

    def with_full_params(self, work: Callable[[], T]) -> T:
        """Runs the model outside a step. Every rank gets the result of rank 0."""
        with torch.no_grad():
            return world().broadcast(self._with_weights(work))

    def local_copy(self, tensor: Tensor) -> Tensor:
        """Returns a checkpoint's tensor as this process holds it, or room for a meta tensor."""
        return torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor

    def _with_weights(self, work: Callable[[], T]) -> T:
        return work()


class _Replicated(SingleProcess):
    def __init__(self, objective: Objective) -> None:
        # A window or a drawn count leaves some passes' adapters without a gradient.
        has_adapters = any(stage.adapter_rank for stage in objective.trunk.config.stages)
        self.root = self.ddp = nn.parallel.DistributedDataParallel(
            _Root(objective), gradient_as_bucket_view=True, find_unused_parameters=has_adapters
        )

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext() if is_last else self.ddp.no_sync()


class _Sharded(SingleProcess):
    def __init__(self, objective: Objective, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh  # both are slow to import
        from torch.distributed.fsdp import fully_shard

        super().__init__(objective)
        self.mesh, self.device = init_device_mesh(device.type, (world().size,)), device
        parts = _set_shards_aside(objective)
        per_use, per_step = _units(objective)
        self.per_step: list[Any] = [*per_step, self.root]  # gathered from first use to last
        for unit in [*per_use, *self.per_step]:
            fully_shard(unit, mesh=self.mesh, reshard_after_forward=unit in per_use)
        for block, saved in parts.items():
            block.to_empty(device=device)
            for weight in block.parameters():
                local(weight.detach()).copy_(saved.pop(0))

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        for unit in self.per_step:
            unit.set_requires_gradient_sync(is_last, recurse=False)
            unit.set_reshard_after_backward(is_last, recurse=False)
        yield

    def local_copy(self, tensor: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        if tensor.ndim == 0:  # an optimiser's count of steps
            return super().local_copy(tensor)
        part = super().local_copy(own_shard(tensor)).to(self.device, copy=True)
        return DTensor.from_local(
            part, self.mesh, [Shard(0)], shape=tensor.shape, stride=tensor.stride()
        )

    def _with_weights(self, work: Callable[[], T]) -> T:
        result = self.root(work)
        for unit in self.per_step:
            unit.reshard()
        return result


def _units(objective: Objective) -> tuple[list[nn.Module], list[nn.Module]]:
    """Returns the blocks that are gathered for each use, and the stages gathered once a step."""
    per_use: list[nn.Module] = []
    per_step: list[nn.Module] = []
    for trunk in objective.modules():
        if isinstance(trunk, Trunk) and objective.is_regular:
            for stage, how in zip(trunk.stages, stage_sharding(trunk.config), strict=True):
                if how == "blocks":
                    per_use += stage.get_submodule("blocks").children()
                elif how == "stage":
                    per_step.append(stage)
    return per_use, per_step


def _set_shards_aside(objective: Objective) -> dict[Block, list[Tensor]]:
    """Takes the shards out of blocks that were built as shards, leaving full-size meta weights."""
    parts = {}
    for block in objective.modules():
        if isinstance(block, Block) and hasattr(next(block.parameters()), "whole_shape"):
            parts[block] = [weight.data for weight in block.parameters()]
            for module in block.modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    shape = vars(weight)["whole_shape"]
                    setattr(module, name, nn.Parameter(weight.new_empty(shape, device="meta")))
    return parts


def parallel(objective: Objective, hardware: Hardware) -> SingleProcess:
    """Wraps an objective for the run's processes. Optimisers must be made afterwards."""
    if hardware.shard:
        wrapper: SingleProcess = _Sharded(objective, hardware.device)
    else:
        wrapper = _Replicated(objective) if world().is_distributed else SingleProcess(objective)
    objective.with_full_params = wrapper.with_full_params  # type: ignore[method-assign]
    return wrapper
