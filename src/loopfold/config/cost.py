"""What a model costs to run and to train, counted from its config without building it."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

from loopfold.config.attention import Heads
from loopfold.config.kinds import KINDS
from loopfold.config.model import ModelConfig
from loopfold.config.parts import FoldPart, PartCost, Reach
from loopfold.config.recipe import Optimizer
from loopfold.config.schedule import EndPass, Inject, Loops, Pool, Unpool, Visit, schedule
from loopfold.config.stage import norm_parameters

FLOAT_BYTES = 4


@dataclass(frozen=True)
class Cost:
    """The size of a model, and its arithmetic and memory for each token."""

    parameters: int
    macs_per_token: int  # matrix products at the full context, head included, no causal saving
    cache_bytes_per_token: int
    activation_bytes_per_token: int  # about what training keeps for the backward pass


def cost(
    config: ModelConfig, loops: Loops = None, recompute: bool = False, length: int | None = None
) -> Cost:
    """Returns a model's cost on sequences of `length` tokens, which is by default its context."""
    width, length = config.width, length or config.context
    input_map, head = KINDS[config.kind].embedding_and_head_cost(config)
    blocks = [stage.block_cost(width) for stage in config.stages]
    adapters = [_adapters_cost(config, index) for index in range(len(config.stages))]
    passes = Counter[int]()
    parameters = input_map.parameters + head.parameters + _trunk_parameters(config)
    first_only = bool(config.encoder and config.encoder.reads_first_only)
    macs = input_map.macs + head.macs * _share(config, config.shapes[-1].stride, first_only)
    cached, kept, this_pass = 0.0, float(head.activations), 0.0
    for step in schedule(config, loops):
        stage, share = config.stages[step.stage], _share(config, step.stride)
        match step:
            case Pool(ratio=ratio) | Unpool(ratio=ratio) if stage.pool == "linear":
                parameters += ratio * width * width
                coarse = share if isinstance(step, Pool) else _share(config, step.stride * ratio)
                macs += ratio * width * width * coarse
            case Pool(ratio=ratio) | Unpool(ratio=ratio) if isinstance(stage.pool, FoldPart):
                own = stage.pool.measured(width, ratio)
                coarse = share if isinstance(step, Pool) else _share(config, step.stride * ratio)
                parameters, macs = parameters + own.parameters, macs + own.macs * coarse
            case Pool(ratio=ratio) if stage.pool == "attention":
                heads, size = cast(Heads, stage.attention).shape
                parameters += (2 * width + 1) * heads * size
                fine = _share(config, step.stride // ratio)
                macs += heads * width * (2 * size / config.context + fine)
            case Inject() if stage.loop.inject == "linear":
                macs += 2 * width * width * share
            case Visit():
                block, attention = blocks[step.stage], stage.parts[0]
                queries = _share(config, step.stride, step.first_only)
                keys, ratio = _share(config, step.key_stride), step.stride // step.key_stride
                macs += (block.macs + adapters[step.stage].macs) * queries
                macs += attention.planned_sequence_macs(width, Reach(length, queries, keys, ratio))
                cached += 0 if config.encoder else attention.cached_numbers(width) * share
                activations = block.activations + attention.kept_scores(length * share)
                this_pass += (width if recompute else activations) * share
            case EndPass(remaining=remaining):
                passes[step.stage] += 1
                if stage.loop.part and not remaining:
                    macs += stage.loop.part.measured(width, passes[step.stage]).macs * share
                if stage.loop.window is None or remaining < stage.loop.window:
                    kept += this_pass
                this_pass = 0
    kept += this_pass + max(block.activations for block in blocks)
    return Cost(parameters, round(macs), round(cached * FLOAT_BYTES), round(kept * FLOAT_BYTES))


def _trunk_parameters(config: ModelConfig) -> int:
    """Counts the trunk with any learned positions and bigrams, and without its folds."""
    width = config.width
    total = norm_parameters(config.final_norm, width)
    total += config.context * config.embed_width if config.learned_positions else 0
    total += config.digit_positions.places * config.embed_width if config.digit_positions else 0
    total += config.bigrams * width
    for stage, shape in zip(config.stages, config.shapes, strict=True):
        total += shape.blocks * stage.block_cost(width).parameters if stage.shares is None else 0
        total += norm_parameters(stage.norm, width) if stage.loop.norm else 0
        total += 2 * width * width if stage.loop.inject == "linear" else 0
        total += 0 if stage.loop.repeat_scale is None else 2 * shape.blocks
        total += stage.loop.positions * width + (stage.loop.inject_scale is not None)
        total += sum(
            one.planned(width).parameters for one in (stage.loop.gate, stage.loop.part) if one
        )
    return total + adapter_parameters(config)


def adapter_parameters(config: ModelConfig) -> int:
    """Counts the parameters of all visits' adapters."""
    return sum(
        shape.blocks * shape.loops * _adapters_cost(config, index).parameters
        for index, shape in enumerate(config.shapes)
    )


def _adapters_cost(config: ModelConfig, index: int) -> PartCost:
    if not config.stages[index].adapter_rank:
        return PartCost(0, 0, 0)
    from loopfold.nn.counting import adapters_cost

    return adapters_cost(config.stages[index], config.width, config.revisits_blocks(index))


def _share(config: ModelConfig, stride: int, first_only: bool = False) -> float:
    """Returns how many states there are at a stride, for each token."""
    if config.encoder is None:
        return 1 / stride
    return (1 if first_only else config.encoder.states(config.context, stride)) / config.context


Sharding = Literal["blocks", "stage", "root"]


def stage_sharding(config: ModelConfig) -> list[Sharding]:
    """Returns, for each stage, the unit that FSDP gathers at once.

    A loop is one unit, so that its visits cost no traffic. Blocks that several stages run stay with
    the root, which is gathered all through a step.
    """
    owners = [config.owner(index) for index in range(len(config.stages))]
    return [
        "root" if owners.count(owner) > 1 else "stage" if shape.looped else "blocks"
        for owner, shape in zip(owners, config.shapes, strict=True)
    ]


class _Weights(NamedTuple):
    """The bytes of a model's weights, by how training treats them."""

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
            if how == "blocks":
                units[how] += [block.parameters] * count
            else:
                units[how].append(count * block.parameters)
            tensors += [part.cost(width).expert_stack for part in stage.parts]
            tensors.append(width * (stage.parts[1].hidden or 0))
        blocks, loops = units["blocks"], units["stage"]
        unit = max(*blocks, *loops, total - sum(blocks + loops))
        shared = sum(loops + units["root"])
        sizes = total, dense, shared, sum(blocks), max(blocks), unit, max(tensors)
        return cls._make(FLOAT_BYTES * size for size in sizes)


@dataclass(frozen=True)
class Footprint:
    """The memory and the traffic of one process in training.

    Both are counted for float32, without what Python, torch and the device's allocator add.
    """

    config: ModelConfig
    optimizer: Optimizer
    processes: int = 1
    shard: bool = False

    def peak_bytes(self, activations: int, micro_batches: int) -> int:
        """Returns the memory held as the backward pass begins or as it ends, whichever is more."""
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
        """Returns the bytes sent in a step. A ring collective sends all but one's own part."""
        weights, others = _Weights.of(self.config), 1 - 1 / self.processes
        if not self.shard:
            return round(2 * weights.all * others)
        unshared = 3 * weights.unshared * micro_batches  # gathered for both passes, and reduced
        muon = weights.dense if self.optimizer == "muon" else 0
        return round((2 * (weights.all - weights.unshared) + unshared + muon) * others)
