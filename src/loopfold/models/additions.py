"""The weights that a trained language model gains: those of new parts, and each visit's adapters.

Whatever loopfold adds starts so that the model computes what it did before.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from loopfold.config.model import ModelConfig
from loopfold.config.relayout import Origin
from loopfold.models.language import LanguageModel
from loopfold.nn.adapters import Adapter, Adapters, adapted_paths
from loopfold.nn.block import Block
from loopfold.nn.module_tools import skeleton

Weights = dict[str, Tensor]


def without_unfitting(weights: Weights, laid: ModelConfig, config: ModelConfig) -> Weights:
    """Leaves out the weights that `config` has no place for, given that they are `laid`'s.

    A sublayer of another kind keeps those whose names and shapes still fit.
    """
    shapes = _shapes(config)

    def is_replaced(name: str) -> bool:
        if ".blocks." not in name:
            return False
        _, _, index, _, _, sublayer, *_ = name.split(".")
        old, new = (getattr(one.stages[int(index)], sublayer, None) for one in (laid, config))
        return getattr(old, "kind", None) != getattr(new, "kind", None)

    return {
        name: weight
        for name, weight in weights.items()
        if name in shapes and (weight.shape == shapes[name] or not is_replaced(name))
    }


def new_weights(config: ModelConfig, kept: Weights) -> Weights:
    """Draws the weights of `config` that are not among those `kept`, apart from adapters."""
    names = [name for name in _shapes(config) if name not in kept and ".adapters." not in name]
    if not names:
        return {}
    in_blocks = {name.split(".", 5)[5] for name in names if ".blocks." in name}

    def free_the_rest(parent: nn.Module, _: str, block: nn.Module) -> None:
        for name, weight in block.named_parameters() if isinstance(block, Block) else ():
            weight.data = weight.data if name in in_blocks else torch.empty(0)

    with register_module_module_registration_hook(free_the_rest):
        drawn = LanguageModel(config).state_dict()
    new = {name: drawn[name] for name in names}
    for index, stage in enumerate(config.stages):
        prefix = f"trunk.stages.{index}"
        if (table := new.get(f"{prefix}.positions.weight")) is not None:
            table.zero_()
        if stage.loop.inject_scale is None and f"{prefix}.inject.weight" in new:
            new[f"{prefix}.inject.weight"][:, : config.width] = 0  # each pass reads only the input
    return new


def first_adapters(
    source: LanguageModel, config: ModelConfig, origins: Sequence[Origin], weights: Weights
) -> Weights:
    """Returns adapters that bring each visit as near to the block that it stands for as they can.

    A visit of a block that was not tied has nothing to restore, so its adapters add zero.
    """
    with skeleton():
        stages: Any = LanguageModel(config).trunk.stages
    old_stages: Any = source.trunk.stages
    found: Weights = {}
    for index, (origin, shape) in enumerate(zip(origins, config.shapes, strict=True)):
        owner, rank = config.owner(index), config.stages[index].adapter_rank
        for visit in range(shape.loops * shape.blocks if rank else 0):
            number, at = divmod(visit, shape.blocks)
            block = stages[owner].blocks[at]
            adapters = Adapters(block, rank, config.revisits_blocks(index))
            stage, place = origin.visited[visit % len(origin.visited)]
            original = old_stages[source.config.owner(stage)].blocks[place].state_dict()
            prefix = f"trunk.stages.{owner}.blocks.{at}."
            shared = {name: weights[prefix + name] for name in block.state_dict()}
            fitting = {
                n: w for n, w in original.items() if n in shared and w.shape == shared[n].shape
            }
            _restore(adapters, block, shared, shared | fitting)
            found |= adapters.state_dict(prefix=f"trunk.stages.{index}.adapters.{number}.{at}.")
    return found


@torch.no_grad()
def _restore(adapters: Adapters, block: Block, shared: Weights, original: Weights) -> None:
    paths = adapted_paths(block, is_revisited=True)
    for name, own in adapters.items():
        path = paths[name]
        if not isinstance(own, Adapter):
            own.load_state_dict({key: original[f"{path}.{key}"] for key in own.state_dict()})
            continue
        if own.bias is not None:
            own.bias.copy_(original[f"{path}.bias"] - shared[f"{path}.bias"])
        wanted, given = original[f"{path}.weight"], shared[f"{path}.weight"]
        if not wanted.equal(given):
            _factorise(wanted.float() - given.float(), own)


def _factorise(lost: Tensor, adapter: Adapter) -> None:
    """Gives an adapter the truncated SVD of a matrix.

    Its two factors share each singular value evenly. But no row of `down` gets shorter than a new
    adapter's, since a direction with zeros in both factors could never learn.
    """
    rank, least = len(adapter.down), adapter.down.norm(dim=1).mean()
    left, values, right = torch.linalg.svd(lost, full_matrices=False)
    lengths = values[:rank].sqrt().maximum(least)
    adapter.down.copy_(lengths[:, None] * right[:rank])
    adapter.up.copy_(left[:, :rank] * values[:rank] / lengths)


def _shapes(config: ModelConfig) -> dict[str, torch.Size]:
    with skeleton():
        return {name: weight.shape for name, weight in LanguageModel(config).state_dict().items()}
