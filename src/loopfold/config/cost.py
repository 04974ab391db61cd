"""What a model costs, counted from its config and schedule without building it."""

from dataclasses import dataclass
from typing import cast

from loopfold.config.attention import Heads
from loopfold.config.kind import kind_named
from loopfold.config.model import ModelConfig
from loopfold.config.parts import Reach
from loopfold.config.schedule import EndPass, Inject, Loops, Pool, Unpool, Visit, schedule
from loopfold.config.stage import norm_parameters

FLOAT_BYTES = 4


@dataclass(frozen=True)
class Cost:
    parameters: int
    macs_per_token: int  # matrix products at the full context, head included, no causal saving
    cache_bytes_per_token: int
    activation_bytes_per_token: int  # about what training keeps for the backward pass


def cost(
    config: ModelConfig, loops: Loops = None, recompute: bool = False, length: int | None = None
) -> Cost:
    """`length` is that of the sequences, if it is not the context."""
    width, length = config.width, length or config.context
    input_map, head = kind_named(config.kind).ends(config)
    blocks = [stage.block_cost(width) for stage in config.stages]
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
                macs += block.macs * queries
                macs += attention.sequence_macs(width, Reach(length, queries, keys, ratio))
                cached += 0 if config.encoder else attention.cached_numbers(width) * share
                activations = block.activations + attention.kept_scores(length * share)
                this_pass += (width if recompute else activations) * share
            case EndPass(remaining=remaining):
                if stage.loop.window is None or remaining < stage.loop.window:
                    kept += this_pass
                this_pass = 0
    kept += this_pass + max(block.activations for block in blocks)
    return Cost(parameters, round(macs), round(cached * FLOAT_BYTES), round(kept * FLOAT_BYTES))


def _trunk_parameters(config: ModelConfig) -> int:
    """With any learned positions and bigrams, and without the folds."""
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
        total += stage.loop.positions * width + (width + 1 if stage.loop.gate else 0)
    return total


def _share(config: ModelConfig, stride: int, first_only: bool = False) -> float:
    """States at a stride, for each token."""
    if config.encoder is None:
        return 1 / stride
    return (1 if first_only else config.encoder.states(config.context, stride)) / config.context
