"""What training holds in each process, and what a process sends to the others in a step."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from loopfold.config.cost import FLOAT_BYTES, block_weights, cost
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
    dense: int  # of the blocks, less their experts
    shared: int  # of the blocks that are visited more than once
    brief: int  # of the others
    largest_brief: int  # one such block
    largest_unit: int
    largest_tensor: int

    @classmethod
    def of(cls, config: ModelConfig) -> "_Weights":
        total, dense, shared, brief = cost(config).parameters, 0, 0, 0
        blocks, stages, tensors = [0], [0], [0]
        for index, how in enumerate(stage_sharding(config)):
            count = config.shapes[index].blocks * (config.owner(index) == index)
            block = block_weights(config.stages[index], config.width)
            dense += count * block.dense
            brief += count * block.all * (how == "blocks")
            shared += count * block.all * (how != "blocks")
            blocks.append(block.all * (how == "blocks"))
            stages.append(count * block.all * (how == "stage"))
            tensors.append(block.largest)
        unit = max(*blocks, *stages, total - brief - sum(stages))
        sizes = total, dense, shared, brief, max(blocks), unit, max(tensors)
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
        weights = _Weights.of(self.config)
        moments = 2 * weights.all - (weights.shared + weights.brief) * (self.optimizer == "muon")
        scratch = 3 * weights.largest_tensor * (self.optimizer == "muon")
        lasting = weights.all - weights.brief
        # A loop's gradients exist from its last pass on, and all do after a first micro-batch.
        early = lasting if micro_batches > 1 else weights.shared
        if self.shard:
            held = (weights.all + moments) // self.processes + lasting + 3 * weights.largest_brief
            parts = weights.all // self.processes
            begins = activations + early + parts * (micro_batches > 1)
            return held + max(begins, parts + lasting + weights.largest_unit)
        if self.processes > 1:  # DDP's buckets stand beside new gradients until those are copied
            early = weights.all * (micro_batches > 1) or early
            return 2 * weights.all + moments + max(activations + early, weights.shared + scratch)
        early = weights.all if micro_batches > 1 else early
        return weights.all + moments + max(activations + early, weights.all + scratch)

    def sent_bytes(self, micro_batches: int) -> int:
        """By ring collectives, in which a gather or a reduction sends all but one's own part."""
        weights, others = _Weights.of(self.config), 1 - 1 / self.processes
        if not self.shard:
            return round(2 * weights.all * others)
        brief = 3 * weights.brief * micro_batches  # gathered for both passes, and reduced
        muon = weights.dense * (self.optimizer == "muon")
        return round((2 * (weights.all - weights.brief) + brief + muon) * others)
