"""Helpers for tensors that FSDP may have sharded along their first axis. Others pass through."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from loopfold.nn.block import Block
from loopfold.training.distributed.group import world


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # DTensor's own module is slow to import


def local(tensor: Any) -> Tensor:
    """Returns this process's part of a tensor, as a view."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Returns the whole tensor, gathered from all processes."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def own_shard(tensor: Tensor) -> Tensor:
    """Cuts this process's part from a tensor, as FSDP does. The last may be short or empty."""
    size = -(-len(tensor) // world().size)
    return tensor[world().rank * size :][:size]


@torch.no_grad()
def assign(tensor: Tensor, values: Tensor) -> None:
    """Copies this process's part of the whole tensor `values` into `tensor`."""
    local(tensor).copy_(own_shard(values) if is_sharded(tensor) else values)


@contextmanager
def building_own_shards(shards: bool = True) -> Iterator[None]:
    """Shards each block as soon as it is built, if `shards`, so that no rank holds the whole model.

    The weights are drawn as in a single process. Such a model can only be given to FSDP.
    """

    def cut(parent: nn.Module, name: str, block: nn.Module) -> None:
        if isinstance(block, Block):
            for weight in block.parameters():
                if not (weight.is_meta or hasattr(weight, "whole_shape")):
                    vars(weight)["whole_shape"] = weight.shape
                    weight.data = own_shard(weight.data).clone()

    with register_module_module_registration_hook(cut) if shards else nullcontext():
        yield
