"""Writes a language model as the standard architecture that its loops unroll to."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from loopfold.config.attention import Attention, LearnedNorm
from loopfold.config.feed_forward import MLP, SoftmaxMoE
from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Visit, schedule
from loopfold.config.stage import Norm
from loopfold.errors import require
from loopfold.files import read_json
from loopfold.interop.export.transformers_folder import write_checkpoint
from loopfold.interop.families import gpt2, llama
from loopfold.interop.foreign_config import their_activation
from loopfold.interop.weights import Weights
from loopfold.models.language import LanguageModel
from loopfold.models.stored import CONFIG
from loopfold.nn.adapters import merged_weights
from loopfold.nn.attention.softmax import QUERY_KEY_EPS

MARK = "_unrolled_from"  # the key in an export's config.json that holds the layout
STEEPNESS = 256  # of the SiLU that stands for a ReLU; a power of 4, so that scaling is exact
_BLOCKS = "trunk.stages.0.blocks"
_OUTPUTS = ("attention.output.", "feed_forward.down")  # the last layer of each sublayer
_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "olmoe": "OlmoeForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}


def is_export(folder: Path) -> bool:
    """Whether a plain export wrote it last. If transformers did, it may hold new weights."""
    theirs = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else None
    return isinstance(theirs, dict) and MARK in theirs and "transformers_version" not in theirs


def write_folder(model: LanguageModel, folder: Path, precision: str) -> str:
    """Returns the name of transformers' class. It refuses a model that no standard one equals."""
    config = model.config
    _require_flat(config)
    weights = _unrolled_weights(model)
    if config.stages[0].norm.kind == "layer":
        theirs, weights = _as_gpt2(config), gpt2.their_weights(weights)
    else:
        theirs = _as_llama(config, weights)
        weights = llama.their_weights(weights, theirs["model_type"])
    architecture = _CLASSES[theirs["model_type"]]
    theirs |= {"architectures": [architecture], MARK: config.layout}
    theirs |= {"dtype": precision, "torch_dtype": precision, "vocab_size": config.vocab_size}
    write_checkpoint(model, theirs | {"tie_word_embeddings": config.tied_head}, weights, folder)
    return architecture


def visits(config: ModelConfig) -> list[Visit]:
    """Returns the model's visits in order. Each becomes one layer of the unrolled model."""
    return [step for step in schedule(config) if isinstance(step, Visit)]


def _lacks(condition: object, what: str) -> None:
    """Refuses the model if `condition` holds, because standard architectures lack `what`."""
    require(
        not condition,
        f"no standard architecture has {what}, so this model has no plain form; export it with "
        "--format transformers",
    )


def _misread(condition: object, what: str, reading: str) -> None:
    """Refuses what transformers honours, but other runtimes silently run as another model."""
    require(
        not condition,
        f"runtimes such as llama.cpp would run {what} as {reading}, so this model has no plain "
        "form; export it with --format transformers",
    )


def _require_flat(config: ModelConfig) -> None:
    _lacks(any(shape.stride > 1 for shape in config.shapes), "folds")
    _lacks(config.bigrams, "embeddings of bigrams")
    _lacks(config.digit_positions or config.head_bias, "digit positions or a bias in the head")
    for stage in config.stages:
        loop, (attention, feed_forward) = stage.loop, stage.parts
        _lacks(attention.kind != "dense", f"{attention.kind} attention")
        _lacks(feed_forward.kind not in ("mlp", "softmax-moe"), f"{feed_forward.kind} layers")
        _lacks(loop.inject != "none", "an input that is injected into each pass")
        _lacks(loop.part, "a loop part of your own")
        _lacks(loop.norm or loop.damping or loop.positions, "a norm, damping or positions by pass")
        is_pre_norm = stage.norm.placement == "pre" and stage.normalises_attention
        _lacks(stage.copy_gate or not is_pre_norm, "norms elsewhere than before")
        differs = stage.parts != config.stages[0].parts
        _lacks(differs, "blocks of several kinds, such as with and without experts")
        norms = (norm and (norm.kind, norm.eps) for norm in (stage.norm, config.final_norm))
        _lacks(len(set(norms)) > 1, "a final norm that is unlike its others")


def _unrolled_weights(model: LanguageModel) -> Weights:
    """Returns a block for each visit, with its adapters, and the scales of loops and embeddings."""
    config, scale = model.config, cast(float, model.config.embed_scale)
    stages: Any = model.trunk.stages
    weights = {k: w for k, w in model.state_dict().items() if not k.startswith("trunk.stages.")}
    weights["input.embedding.weight"] = scale * weights["input.embedding.weight"]
    for name in [name for name in weights if name.startswith("trunk.norm.") and config.tied_head]:
        weights[name] = weights[name] / scale
    for number, step in enumerate(visits(config)):
        block = stages[config.owner(step.stage)].blocks[step.block]
        adapters = stages[step.stage].adapters_at(step)
        block = merged_weights(block, adapters) if adapters else block.state_dict()
        if step.number and config.stages[step.stage].loop.repeat_scale is not None:
            scales = stages[step.stage].repeat_scales[step.block].detach()
            for output, factor in zip(_OUTPUTS, scales, strict=True):
                block |= {name: factor * w for name, w in block.items() if name.startswith(output)}
        weights |= {f"{_BLOCKS}.{number}.{name}": weight for name, weight in block.items()}
    return weights


def _as_gpt2(config: ModelConfig) -> dict[str, Any]:
    stage = config.stages[0]
    attention, mlp = cast(tuple[Attention, MLP], stage.parts)
    heads, size = attention.shape
    usual = replace(attention, rotary=0, bias=True, key_heads=heads)
    is_gpt2 = (
        config.learned_positions
        and attention == replace(usual, learned_norm=None, query_key_norm=False)
        and heads * size == config.width
        and mlp == MLP(hidden=mlp.hidden, activation=mlp.activation, bias=True)
    )
    _lacks(not is_gpt2, "layer norms without GPT-2's learned positions, biases and plain MLP")
    _misread(mlp.activation not in ("gelu", "gelu_tanh"), f"GPT-2's {mlp.activation}", "GELU")
    return {
        "model_type": "gpt2",
        **{"n_layer": len(visits(config)), "n_embd": config.width, "n_head": heads},
        **{"n_positions": config.context, "n_ctx": config.context, "n_inner": mlp.hidden},
        **{"resid_pdrop": stage.dropout, "attn_pdrop": attention.dropout},
        "activation_function": their_activation(mlp.activation),
        "layer_norm_epsilon": stage.norm.eps,
    }


def _as_llama(config: ModelConfig, weights: Weights) -> dict[str, Any]:
    """Returns the config of Llama, or of the relative that fits. It may change `weights`."""
    stage = config.stages[0]
    attention, layer = cast(tuple[Attention, MLP | SoftmaxMoE], stage.parts)
    _lacks(
        config.learned_positions or 2 * attention.rotated_pairs != attention.shape[1],
        "RMS norms without rotary positions on the whole head",
    )
    attention = _with_learned_norm(attention, stage.norm, weights)
    layer = _gated(layer, weights)
    rotary: dict[str, Any] = {"rope_theta": attention.rotary_base}
    if scaling := attention.rotary_scaling:
        given = {key: getattr(scaling, ours) for ours, key in llama.SCALING_KEYS.items()}
        rotary["rope_scaling"] = {"rope_type": "llama3", **given, **rotary}
    _misread(layer.activation != "silu", f"a gate of {layer.activation}", "SiLU")
    family = _family(attention, layer, config.width)
    is_llama = family["model_type"] in ("llama", "mixtral")
    _misread(
        scaling and not is_llama, "rotary scaling beside a norm of queries and keys", "unscaled"
    )
    return {
        **family,
        **{"num_hidden_layers": len(visits(config)), "hidden_size": config.width},
        **{"num_attention_heads": attention.shape[0], "head_dim": attention.shape[1]},
        **{"num_key_value_heads": attention.cached_heads, "attention_dropout": attention.dropout},
        **{"intermediate_size": layer.hidden, "max_position_embeddings": config.context},
        "hidden_act": "silu",
        "rms_norm_eps": stage.norm.eps,
        **rotary,
    }


def _family(attention: Attention, layer: MLP | SoftmaxMoE, width: int) -> dict[str, Any]:
    norm, bias = attention.learned_norm, {"attention_bias": attention.bias}
    if isinstance(layer, MLP) and norm is None:
        return {"model_type": "llama", "mlp_bias": layer.bias, **bias}
    _lacks(layer.bias, "feed-forward biases beside experts or a norm of queries and keys")
    if isinstance(layer, MLP):
        _lacks(norm and norm.across_heads, "a norm across all heads without experts")
        return {"model_type": "qwen3", **bias}
    active = {"num_experts_per_tok": layer.active}
    if norm is None:
        _lacks(attention.bias or not layer.renormalise, "these experts beside this attention")
        return {"model_type": "mixtral", "num_local_experts": layer.experts, **active}
    routing = {"num_experts": layer.experts, "norm_topk_prob": layer.renormalise, **active, **bias}
    if not norm.across_heads:
        _misread(not layer.renormalise, "this softmax over all experts", "one over the chosen")
        return {"model_type": "qwen3_moe", "moe_intermediate_size": layer.hidden, **routing}
    _lacks(attention.shape[0] * attention.shape[1] != width, "a norm across heads of this size")
    _misread(layer.renormalise, "this softmax over the chosen experts", "one over all")
    return {"model_type": "olmoe", **routing}


def _with_learned_norm(attention: Attention, norm: Norm, weights: Weights) -> Attention:
    """Rescales queries and keys in `weights`, as standard models have one epsilon for all norms."""
    own = LearnedNorm(eps=QUERY_KEY_EPS) if attention.query_key_norm else attention.learned_norm
    if own is None:
        return attention
    factor = (norm.eps / own.eps) ** 0.5 if norm.eps and own.eps else 1
    for name in [name for name in weights if name.split(".")[-2] in ("query", "key")]:
        weights[name] = factor * weights[name]
        if attention.query_key_norm:
            weights[f"{name.rpartition('.')[0]}_norm.weight"] = torch.ones(attention.shape[1])
    return replace(attention, query_key_norm=False, learned_norm=own)


def _gated(layer: MLP | SoftmaxMoE, weights: Weights) -> MLP | SoftmaxMoE:
    """Rewrites a squared ReLU as a steep SiLU that gates its own input, which all runtimes have.

    For a steepness k, SiLU(kx) x / k differs from ReLU(x)² by less than 0.5 / k². The norm before
    it takes a part of the 1 / k, so that all the weights stay in float16's range.
    """
    if layer.gated:
        return layer
    _lacks(layer.activation != "relu2", f"RMS norms and an MLP of {layer.activation} with no gate")
    share = STEEPNESS**0.5
    for name, weight in list(weights.items()):
        if ".feed_forward_norm." in name:
            weights[name] = weight / share
        elif ".feed_forward.router." in name:
            weights[name] = weight * share
        elif ".feed_forward.up" in name:
            weight = weight if name.endswith("bias") else weight * share
            gate, up = weight * STEEPNESS, weight / STEEPNESS
            if isinstance(layer, MLP):
                weights[name.replace(".up.", ".gate.")], weights[name] = gate, up
            else:
                weights[name] = torch.cat([gate, up], -1)
    return replace(layer, gated=True, activation="silu")
