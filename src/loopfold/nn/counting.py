"""The cost of a part whose config does not give one."""

import functools

from loopfold.config.parts import Part, PartCost
from loopfold.nn.layers import InitScales
from loopfold.nn.skeleton import skeleton


@functools.lru_cache(256)
def counted_cost(part: Part, width: int) -> PartCost:
    with skeleton():
        weights = list(part.build(width, InitScales(1, 1)).parameters())
    matrices = [weight for weight in weights if weight.ndim >= 2]
    return PartCost(
        parameters=sum(weight.numel() for weight in weights),
        macs=sum(weight.numel() for weight in matrices),
        activations=sum(weight.shape[0] for weight in matrices),
    )
