"""What a model costs, counted from its config and schedule without building it."""

from dataclasses import dataclass
from typing import NamedTuple

from loopfold.config.model import ModelConfig
from loopfold.config.parts import MLP, Attention, Norm, SigmaMoE, StageConfig, SwitchHead
from loopfold.config.schedule import EndPass, Inject, Loops, Pool, Unpool, Visit, schedule

FLOAT_BYTES = 4


@dataclass(frozen=True)
class Cost:
    parameters: int
    macs_per_token: int  # matrix products at the full context, head included, no causal saving
    cache_bytes_per_token: int
    activation_bytes_per_token: int  # a rough guess at what training keeps for the backward pass


class _Part(NamedTuple):
    parameters: int
    macs: int  # for one state
    activations: int


def cost(config: ModelConfig, loops: Loops = None, recompute: bool = False) -> Cost:
    d, (input_map, head) = config.width, _ends(config)
    parameters = input_map.parameters + head.parameters + _norm(config.final_norm, d)
    parameters += config.learned_positions * config.context * d
    blocks = [_block(stage, d) for stage in config.stages]
    for stage, shape, block in zip(config.stages, config.shapes, blocks, strict=True):
        parameters += shape.blocks * block.parameters * (stage.shares is None)
        parameters += stage.loop.norm * _norm(stage.norm, d) + stage.loop.positions * d
        parameters += (stage.loop.inject == "linear") * 2 * d * d

    macs = input_map.macs + head.macs / config.shapes[-1].stride
    cached, kept, this_pass = 0.0, float(head.activations), 0.0
    for step in schedule(config, loops):
        stage, share = config.stages[step.stage], 1 / step.stride
        match step:
            case Pool(ratio=ratio) | Unpool(ratio=ratio) if stage.pool == "linear":
                parameters += ratio * d * d
                macs += d * d * share * (ratio if isinstance(step, Pool) else 1)
            case Inject() if stage.loop.inject == "linear":
                macs += 2 * d * d * share
            case Visit():
                assert stage.attention
                (heads, size), block = stage.attention.shape, blocks[step.stage]
                macs += (block.macs + 2 * heads * size * config.context * share) * share
                cached += 2 * stage.attention.cached_heads * size * share
                this_pass += (d if recompute else block.activations) * share
            case EndPass(remaining=remaining):
                kept += this_pass * (remaining < (stage.loop.window or remaining + 1))
                this_pass = 0
    kept += this_pass + max(block.activations for block in blocks)
    return Cost(parameters, round(macs), round(cached * FLOAT_BYTES), round(kept * FLOAT_BYTES))


def _ends(config: ModelConfig) -> tuple[_Part, _Part]:
    """The input map and the head."""
    d, prompt = config.width, config.prompt
    outputs = config.vocab_size if prompt is None else prompt.outputs
    head = _Part((d + config.head_bias) * outputs, d * outputs, 3 * outputs)
    if prompt is None:
        return _Part(d * config.vocab_size, 0, 0), head
    return _Part((prompt.inputs + 1) * d, prompt.inputs * d, 0), head


def _block(stage: StageConfig, d: int) -> _Part:
    assert stage.attention and stage.feed_forward
    norms = _Part((1 + stage.normalises_feed_forward) * _norm(stage.norm, d), 0, 6 * d)
    parts = norms, _attention(stage.attention, d), _feed_forward(stage.feed_forward, d)
    return _Part._make(map(sum, zip(*parts, strict=True)))


def _norm(norm: Norm | None, d: int) -> int:
    return 0 if norm is None else d * (2 if norm.kind == "layer" else 1)


def _attention(config: Attention | SwitchHead, d: int) -> _Part:
    heads, size = config.shape
    inner, keys = heads * size, config.cached_heads * size
    if isinstance(config, Attention):
        weights = 2 * d * (inner + keys)
        return _Part(weights + config.bias * (inner + 2 * keys + d), weights, 8 * inner)
    always = 2 * d * inner + (1 + config.value_router) * heads * config.experts * d
    each = 2 * d * inner  # one value expert and one output expert for every head
    return _Part(always + config.experts * each, always + config.active * each, 8 * inner)


def _feed_forward(config: MLP | SigmaMoE, d: int) -> _Part:
    hidden = config.hidden
    assert hidden
    if isinstance(config, MLP):
        weights = (2 + config.gated) * d * hidden
        biases = config.bias * ((1 + config.gated) * hidden + d)
        return _Part(weights + biases, weights, (2 + 2 * config.gated) * hidden)
    assert config.experts and config.active
    router, each = d * config.experts, 2 * d * hidden
    kept = config.active * hidden + 2 * config.experts
    return _Part(router + config.experts * each, router + config.active * each, kept)
