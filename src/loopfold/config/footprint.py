"""What training holds in each process, and what a process sends to the others in a step."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from loopfold.config.cost import FLOAT_BYTES, cost
from loopfold.config.model import ModelConfig
from loopfold.config.recipe import Optimizer

Sharding = Literal["blocks", "stage", "root"]


def stage_sharding(config: ModelConfig) -> list[Sharding]:
    """What FSDP gathers as one. A loop is one unit, so that its visits cost no traffic.

    Blocks that several stages run stay with the root, which is gathered all through a step.
    """
    owners = [config.owner(index) for index in range(len(config.stages))]
    return [
        "root" if owners.count(owner) > 1 else "stage" if shape.looped else "blocks"
        for owner, shape in zip(owners, config.shapes, strict=True)
    ]


class _Weights(NamedTuple):
    """In bytes."""

    all: int
    dense: int  # of the blocks, without their experts
    shared: int  # of the blocks that are visited more than once
    unshared: int  # of the other blocks
    largest_unshared: int  # one such block
    largest_unit: int  # that FSDP gathers as one
    largest_tensor: int

    @classmethod
    def of(cls, config: ModelConfig) -> "_Weights":
        total, dense, tensors = cost(config).parameters, 0, [0]
        units: dict[Sharding, list[int]] = {"blocks": [0], "stage": [0], "root": [0]}
        for index, how in enumerate(stage_sharding(config)):
            count = config.shapes[index].blocks if config.owner(index) == index else 0
            stage, width = config.stages[index], config.width
            block = stage.block_cost(width)
            dense += count * (block.parameters - 2 * block.expert_stack)
            units[how] += (
                [block.parameters] * count if how == "blocks" else [count * block.parameters]
            )
            tensors += [part.cost(width).expert_stack for part in stage.parts]
            tensors.append(width * (stage.parts[1].hidden or 0))
        blocks, loops = units["blocks"], units["stage"]
        unit = max(*blocks, *loops, total - sum(blocks + loops))
        sizes = (
            total,
            dense,
            sum(loops + units["root"]),
            sum(blocks),
            max(blocks),
            unit,
            max(tensors),
        )
        return cls._make(FLOAT_BYTES * size for size in sizes)


@dataclass(frozen=True)
class Footprint:
    """Counted for float32, without what Python, torch and the device's allocator add."""

    config: ModelConfig
    optimizer: Optimizer
    processes: int = 1
    shard: bool = False

    def peak_bytes(self, activations: int, micro_batches: int) -> int:
        """The larger of two moments: as the backward pass begins, and as it ends."""
        weights, accumulates = _Weights.of(self.config), micro_batches > 1
        moments, scratch = 2 * weights.all, 0
        if self.optimizer == "muon":  # it keeps one moment where AdamW keeps two
            moments -= weights.shared + weights.unshared
            scratch = 3 * weights.largest_tensor
        # A loop's gradients exist from its last pass on, and all do after a first micro-batch.
        early = weights.all if accumulates else weights.shared
        if self.shard:
            gathered, shards = weights.all - weights.unshared, weights.all // self.processes
            held = (
                (weights.all + moments) // self.processes + gathered + 3 * weights.largest_unshared
            )
            early = gathered + shards if accumulates else weights.shared
            return held + max(activations + early, shards + gathered + weights.largest_unit)
        if self.processes > 1:  # DDP's buckets stand beside new gradients until those are copied
            return 2 * weights.all + moments + max(activations + early, weights.shared + scratch)
        return weights.all + moments + max(activations + early, weights.all + scratch)

    def sent_bytes(self, micro_batches: int) -> int:
        """By ring collectives, in which a gather or a reduction sends all but one's own part."""
        weights, others = _Weights.of(self.config), 1 - 1 / self.processes
        if not self.shard:
            return round(2 * weights.all * others)
        unshared = 3 * weights.unshared * micro_batches  # gathered for both passes, and reduced
        muon = weights.dense if self.optimizer == "muon" else 0
        return round((2 * (weights.all - weights.unshared) + unshared + muon) * others)
