"""What a model costs, counted from its config and schedule without building it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from loopfold.config.encoder import EncoderConfig
from loopfold.config.model import ModelConfig
from loopfold.config.parts import (
    MLP,
    Attention,
    Convolution,
    Heads,
    Neighbours,
    Norm,
    Relative,
    SigmaMoE,
    StageConfig,
    SwitchHead,
)
from loopfold.config.schedule import EndPass, Inject, Loops, Pool, Unpool, Visit, schedule
from loopfold.tabular import config as tables

FLOAT_BYTES = 4


@dataclass(frozen=True)
class Cost:
    parameters: int
    macs_per_token: int  # matrix products at the full context, head included, no causal saving
    cache_bytes_per_token: int
    activation_bytes_per_token: int  # about what training keeps for the backward pass


class BlockWeights(NamedTuple):
    all: int
    dense: int  # all but the experts
    largest: int  # tensor


class _Part(NamedTuple):
    parameters: int
    macs: int  # for one state
    activations: int


def cost(
    config: ModelConfig, loops: Loops = None, recompute: bool = False, length: int | None = None
) -> Cost:
    """`length` is that of the rows, if it is not the context."""
    d, (input_map, head) = config.width, _ends(config)
    parameters = input_map.parameters + head.parameters + _norm(config.final_norm, d)
    parameters += config.learned_positions * config.context * config.embed_width
    blocks = [_block(stage, d) for stage in config.stages]
    for stage, shape, block in zip(config.stages, config.shapes, blocks, strict=True):
        parameters += shape.blocks * block.parameters * (stage.shares is None)
        parameters += stage.loop.norm * _norm(stage.norm, d) + stage.loop.positions * d
        parameters += (stage.loop.inject == "linear") * 2 * d * d

    first_only = bool(config.encoder and config.encoder.reads_first_only)
    macs = input_map.macs + head.macs * _share(config, config.shapes[-1].stride, first_only)
    cached, kept, this_pass = 0.0, float(head.activations), 0.0
    for step in schedule(config, loops):
        stage, share = config.stages[step.stage], _share(config, step.stride)
        match step:
            case Pool(ratio=ratio) | Unpool(ratio=ratio) if stage.pool == "linear":
                parameters += ratio * d * d
                coarse = share if isinstance(step, Pool) else _share(config, step.stride * ratio)
                macs += ratio * d * d * coarse
            case Inject() if stage.loop.inject == "linear":
                macs += 2 * d * d * share
            case Visit():
                block, attention, remembered, scores = blocks[step.stage], stage.attention, d, 0.0
                macs += _visit_macs(config, step, block, length or config.context)
                if isinstance(attention, Heads):
                    remembered = 2 * attention.cached_heads * attention.shape[1]
                    if attention.dropout or isinstance(attention, Relative):  # no fused softmax
                        scores = 3 * attention.shape[0] * (length or config.context) * share
                cached += remembered * share * (not config.encoder)
                this_pass += (d if recompute else block.activations + scores) * share
            case EndPass(remaining=remaining):
                kept += this_pass * (remaining < (stage.loop.window or remaining + 1))
                this_pass = 0
    kept += this_pass + max(block.activations for block in blocks)
    return Cost(parameters, round(macs), round(cached * FLOAT_BYTES), round(kept * FLOAT_BYTES))


def _share(config: ModelConfig, stride: int, first_only: bool = False) -> float:
    """States at a stride, for each token."""
    if config.encoder is None:
        return 1 / stride
    return (1 if first_only else config.encoder.states(config.context, stride)) / config.context


def _visit_macs(config: ModelConfig, step: Visit, block: _Part, length: int) -> float:
    attention, d = config.stages[step.stage].attention, config.width
    queries = _share(config, step.stride, step.first_only)
    if not isinstance(attention, Heads):
        return block.macs * queries
    keys, inner = _share(config, step.key_stride), attention.cached_heads * attention.shape[1]
    for_key = 2 * d * inner
    if isinstance(attention, SwitchHead):
        routed = attention.value_router * attention.shape[0] * attention.experts
        for_key = d * ((1 + attention.active) * inner + routed)
    macs = (block.macs - for_key) * queries + for_key * keys
    macs += 2 * math.prod(attention.shape) * length * queries * keys
    if isinstance(attention, Relative):
        distances = step.stride // step.key_stride * queries + keys
        macs += inner * distances * (d + length * queries)
    return macs


def _ends(config: ModelConfig) -> tuple[_Part, _Part]:
    """The input map and the head."""
    if config.encoder:
        return _encoder_ends(config, config.encoder)
    if isinstance(attention := config.stages[0].attention, Neighbours):
        return _table_ends(config.width, config.column_width, attention)
    d, prompt = config.width, config.prompt
    outputs = config.vocab_size if prompt is None else prompt.outputs
    head = _Part((d + config.head_bias) * outputs, d * outputs, outputs + outputs // 4)
    if prompt is None:
        return _Part(d * config.vocab_size * (not config.tied_head), 0, 0), head
    return _Part((prompt.inputs + 1) * d, prompt.inputs * d, 0), head


def _table_ends(d: int, c: int, attention: Neighbours) -> tuple[_Part, _Part]:
    """The arithmetic that grows with the number of columns is not counted."""
    gates = (attention.shape[0] + attention.linear_heads) * (2 * tables.BASES + 1)
    columns = (tables.DESCRIPTORS + tables.FACTS + 3 * c + 2 + d) * c + (c + 1) * gates
    rows, head = (tables.ROW_INPUTS + tables.FACTS) * d, tables.OUTPUTS * d
    return _Part(columns + rows + d, rows, 0), _Part(head, head, 3 * tables.OUTPUTS)


def _encoder_ends(config: ModelConfig, encoder: EncoderConfig) -> tuple[_Part, _Part]:
    d, e, head = config.width, config.embed_width, encoder.head
    projection = bool(encoder.embed_width) * d
    rows = (config.vocab_size + encoder.token_types) * e + _norm(encoder.embed_norm, e)
    input_map = _Part(rows + (e + 1) * projection, e * projection, 0)
    if head is None:
        return input_map, _Part(0, 0, 0)
    outputs, tied = head.outputs(config.vocab_size), head.task == "masked"
    read = e if tied else d
    hidden = bool(head.activation) * read
    parameters = (d + 1 + 2 * tied) * hidden + (1 + read * (not tied)) * outputs
    return input_map, _Part(parameters, d * hidden + read * outputs, outputs // 2 + 3 * hidden)


def block_weights(stage: StageConfig, d: int) -> BlockWeights:
    """Norms, routers and biases, which are few, count among the dense matrices."""
    attention, feed_forward = stage.attention, stage.feed_forward
    assert attention and feed_forward and feed_forward.hidden
    total, routed = _block(stage, d).parameters, [0]
    if isinstance(attention, SwitchHead):
        routed.append(attention.experts * d * math.prod(attention.shape))
    if isinstance(feed_forward, SigmaMoE) and feed_forward.experts:
        routed.append(feed_forward.experts * d * feed_forward.hidden)
    return BlockWeights(total, total - 2 * sum(routed), max(*routed, d * feed_forward.hidden))


def _block(stage: StageConfig, d: int) -> _Part:
    assert stage.attention and stage.feed_forward
    norms = _Part((1 + stage.normalises_feed_forward) * _norm(stage.norm, d), 0, 4 * d)
    parts = norms, _attention(stage.attention, d), _feed_forward(stage.feed_forward, d)
    return _Part._make(map(sum, zip(*parts, strict=True)))


def _norm(norm: Norm | None, d: int) -> int:
    return 0 if norm is None else d * (2 if norm.kind == "layer" else 1)


def _attention(config: Heads | Convolution, d: int) -> _Part:
    if isinstance(config, Convolution):
        return _Part((2 * d + config.span) * d, 2 * d * d, 3 * d)
    heads, size = config.shape
    inner, keys = heads * size, config.cached_heads * size
    kept = (4 + 2 * config.query_key_norm) * inner
    if isinstance(config, Attention):
        weights = 2 * d * (inner + keys)
        return _Part(weights + config.bias * (inner + 2 * keys + d), weights, kept)
    if isinstance(config, Relative):  # with two products for the token types
        return _Part((5 * d + 7) * inner + d, (4 * d + 2) * inner, 10 * inner)
    if isinstance(config, Neighbours):
        values = inner + (config.linear_heads + 1) * size
        weights = d * (2 * inner + heads + 2 * values)
        return _Part(weights, weights, 8 * values)
    assert isinstance(config, SwitchHead)
    always = 2 * d * inner + (1 + config.value_router) * heads * config.experts * d
    each = 2 * d * inner  # one value expert and one output expert for every head
    return _Part(always + config.experts * each, always + config.active * each, kept)


def _feed_forward(config: MLP | SigmaMoE, d: int) -> _Part:
    hidden = config.hidden
    assert hidden
    if isinstance(config, MLP):
        weights = (2 + config.gated) * d * hidden
        biases = config.bias * ((1 + config.gated) * hidden + d)
        kept = 1 + (config.activation != "relu") + 2 * config.gated
        return _Part(weights + biases, weights, kept * hidden)
    assert config.experts and config.active
    router, each = d * config.experts, 2 * d * hidden
    kept = config.active * hidden + 2 * config.experts
    return _Part(router + config.experts * each, router + config.active * each, kept)
