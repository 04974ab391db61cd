"""Llama and its relatives: their configs as ours, and their weights to and from ours."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from loopfold.config.attention import Attention, Heads, LearnedNorm, RotaryScaling
from loopfold.config.feed_forward import MLP, SoftmaxMoE
from loopfold.config.model import ModelConfig
from loopfold.config.stage import Norm, StageConfig
from loopfold.errors import require
from loopfold.interop.foreign_config import (
    ANY_MODEL,
    GENERATION,
    ForeignConfig,
    Keys,
    generation_fields,
    our_activation,
    require_architecture,
)
from loopfold.interop.tokenizers import read_tokenizer
from loopfold.interop.weights import Weights, drop_tied_head, names_of, renamed, require_match
from loopfold.models.language import LanguageModel
from loopfold.models.stored import CONFIG

_DENSE = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
_EXPERTS = _DENSE | {"num_local_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
_MANY_EXPERTS = _DENSE | {"num_experts_per_tok": 8, "norm_topk_prob": False}
DEFAULTS: dict[str, ForeignConfig] = {  # by model_type
    "llama": _DENSE | {"max_position_embeddings": 2048},
    "mistral": _DENSE | {"max_position_embeddings": 131_072},
    "qwen2": _DENSE | {"max_position_embeddings": 32_768},
    "qwen3": _DENSE | {"max_position_embeddings": 32_768, "head_dim": 128},
    "granitemoe": _EXPERTS | {"max_position_embeddings": 2048},
    "mixtral": _EXPERTS
    | {"max_position_embeddings": 131_072, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "olmoe": _MANY_EXPERTS
    | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "num_local_experts": 64},
    "qwen3_moe": _MANY_EXPERTS | {"max_position_embeddings": 32_768, "num_local_experts": 128},
}
_KEYS = Keys(
    honoured="hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim "
    "num_key_value_heads hidden_act rms_norm_eps attention_dropout rope_theta rope_scaling "
    "rope_parameters",
    harmless="pretraining_tp is_llama_config",
    required={
        "is_causal": True,
        "partial_rotary_factor": 1,
        "rope_interleaved": False,
        "quantization_config": None,
    },
    assumed={"use_mrope": False, "is_decoder": False},
)
_QWEN = Keys(honoured="sliding_window use_sliding_window", harmless="max_window_layers layer_types")
_BIAS = Keys(honoured="attention_bias")
_ROUTER = Keys(
    honoured="num_experts num_local_experts num_experts_per_tok",
    harmless="output_router_logits router_aux_loss_coef",  # we have a balancing loss of our own
)
_GRANITE = Keys("attention_multiplier embedding_multiplier residual_multiplier logits_scaling")
_QWEN_EXPERTS = Keys(
    honoured="norm_topk_prob moe_intermediate_size",
    required={"decoder_sparse_step": 1, "mlp_only_layers": None},
)
_OWN_KEYS = {
    "llama": Keys(honoured="attention_bias mlp_bias"),
    "mistral": Keys(honoured="sliding_window"),
    "qwen2": _QWEN,
    "qwen3": _QWEN | _BIAS,
    "granitemoe": _ROUTER | _BIAS | _GRANITE,
    "mixtral": _ROUTER | Keys(honoured="sliding_window", assumed={"router_jitter_noise": 0}),
    "olmoe": _ROUTER | _BIAS | Keys(honoured="norm_topk_prob", required={"clip_qkv": None}),
    "qwen3_moe": _ROUTER | _BIAS | _QWEN | _QWEN_EXPERTS,
}
_ROTARY_KEYS = Keys(honoured="rope_theta rope_type type", required={"partial_rotary_factor": 1})
SCALING_KEYS = {  # from the fields of `RotaryScaling` to their keys
    "factor": "factor",
    "context": "original_max_position_embeddings",
    "low": "low_freq_factor",
    "high": "high_freq_factor",
}

_NAMES = {
    "input.embedding": "embed_tokens",
    "trunk.stages.0.blocks": "layers",
    "trunk.norm": "norm",
    "head.": "lm_head.",
    "attention_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    **{f"attention.{p}_norm": f"self_attn.{p[0]}_norm" for p in ("query", "key")},
    **{f"attention.{p}": f"self_attn.{p[0]}_proj" for p in ("query", "key", "value", "output")},
    **{f"feed_forward.{part}.": f"mlp.{part}_proj." for part in ("gate", "up", "down")},
    "feed_forward.router": "mlp.gate",
    "feed_forward.up": "mlp.experts.gate_up_proj",
    "feed_forward.down": "mlp.experts.down_proj",
}
_MIXTRAL = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
# From the names of stored files to those that transformers has in memory, as in `_NAMES`.
_STORED = {
    ".block_sparse_moe.": ".mlp.",
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer.": "gate.",
    "router.": "gate.",
    **{f".{old}.": f".{new}." for new, old in _MIXTRAL.items() if old[0] == "w"},
}
_ONE_EXPERT = re.compile(r"(.+\.experts)\.0\.down_proj\.weight")


def read_config(given: ForeignConfig, folder: Path) -> tuple[ModelConfig, str | None]:
    kind = given["model_type"]
    keys = ANY_MODEL | GENERATION | _KEYS | _OWN_KEYS[kind]
    theirs = {**DEFAULTS[kind], **keys.check(given, CONFIG)}
    require_architecture(theirs, "ForCausalLM")
    slides = kind in ("mistral", "mixtral") or theirs.get("use_sliding_window")
    window = given.get("sliding_window", None if kind == "mixtral" else 4096) if slides else None
    require(
        not window or window >= theirs["max_position_embeddings"],
        f"sliding_window {window} is not supported",
    )
    # Granite scales every update. Scaling the embeddings the other way gives the same normed
    # states, and leaves the weights exactly as they are stored.
    residual = theirs.get("residual_multiplier", 1.0)
    norm = Norm(eps=theirs["rms_norm_eps"] / residual**2)
    stage = StageConfig(
        attention=_attention(theirs),
        feed_forward=_feed_forward(theirs),
        norm=replace(norm, placement="pre"),
    )
    tokenizer = read_tokenizer(folder, kind)
    config = ModelConfig(
        layout=f"{theirs['num_hidden_layers']}{'e' if 'num_local_experts' in theirs else ''}",
        width=theirs["hidden_size"],
        vocab_size=theirs["vocab_size"],
        context=theirs["max_position_embeddings"],
        stages=(stage,),
        final_norm=norm,
        embed_scale=theirs.get("embedding_multiplier", 1.0) / residual,
        tied_head=theirs.get("tie_word_embeddings", False),
        init="gpt2",
        start_token=tokenizer.start_token(),
        prefix_token=tokenizer.prefix_token,
        **generation_fields(theirs, folder),
    )
    return config, tokenizer.json


def _attention(theirs: ForeignConfig) -> Attention:
    kind, heads = theirs["model_type"], theirs["num_attention_heads"]
    norm = LearnedNorm(across_heads=kind == "olmoe", eps=theirs["rms_norm_eps"])
    return Attention(
        heads=heads,
        head_size=theirs.get("head_dim") or theirs["hidden_size"] // heads,
        key_heads=theirs.get("num_key_value_heads"),
        bias=kind == "qwen2" or theirs.get("attention_bias", False),
        query_key_norm=False,
        learned_norm=norm if kind in ("qwen3", "qwen3_moe", "olmoe") else None,
        dropout=theirs.get("attention_dropout") or 0.0,
        **_rotary(theirs),
    )


def _feed_forward(theirs: ForeignConfig) -> MLP | SoftmaxMoE:
    activation = our_activation(theirs["hidden_act"])
    if "num_local_experts" not in theirs:
        bias = theirs.get("mlp_bias", False)
        return MLP(hidden=theirs["intermediate_size"], activation=activation, gated=True, bias=bias)
    return SoftmaxMoE(
        experts=theirs.get("num_experts", theirs["num_local_experts"]),
        active=theirs["num_experts_per_tok"],
        hidden=theirs.get("moe_intermediate_size") or theirs["intermediate_size"],
        activation=activation,
        renormalise=theirs["norm_topk_prob"],
    )


def _rotary(theirs: ForeignConfig) -> dict[str, Any]:
    """Returns the rotary fields. As in transformers, rope_scaling overrides rope_parameters."""
    rotary = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    kinds = rotary.get("rope_type"), rotary.get("type")
    for kind in kinds:
        require(
            kind in (None, "default", "llama3"),
            f"the rotary scaling {kind!r:.40} (rope_scaling or rope_parameters) is not supported",
        )
    keys, scaling = _ROTARY_KEYS, None
    if "llama3" in kinds:
        keys |= Keys(honoured=" ".join(SCALING_KEYS.values()))
        scaling = RotaryScaling(**{ours: rotary[key] for ours, key in SCALING_KEYS.items()})
    base = keys.check(rotary, "rope_parameters").get("rope_theta", theirs["rope_theta"])
    return {"rotary_base": base, "rotary_scaling": scaling}


def read_weights(
    tensors: Weights, given: ForeignConfig, config: ModelConfig, name: Path
) -> Weights:
    kind, (attention, feed_forward) = given["model_type"], config.stages[0].parts
    tensors = {
        renamed(key.removeprefix("model."), _STORED): tensor
        for key, tensor in tensors.items()
        if not key.endswith("rotary_emb.inv_freq")
    }
    drop_tied_head(tensors, "embed_tokens.weight", config, name)
    names = {ours: renamed(ours, _NAMES) for ours in names_of(LanguageModel, config)}
    if kind == "qwen2":  # its output projection has no bias, and ours needs one
        zeros = torch.zeros(config.width)
        tensors = {key: zeros for key in names.values() if key.endswith("o_proj.bias")} | tensors
    who = f"{name}, as a {kind} model,"
    if isinstance(feed_forward, SoftmaxMoE):
        _stack_experts(tensors, feed_forward.experts or 0, who)
    require_match(names.values(), tensors, who)
    weights = {
        ours: tensors[key].mT if tensors[key].ndim == 3 else tensors[key]
        for ours, key in names.items()
    }
    if kind == "granitemoe":  # it has its own scales for attention's scores, and for the logits
        assert isinstance(attention, Heads)
        for_scores = given.get("attention_multiplier", 1.0) * attention.shape[1] ** 0.5
        for key in (key for key in weights if ".attention.query." in key):
            weights[key] = for_scores * weights[key].float()
        final = weights["trunk.norm.weight"].float()
        weights["trunk.norm.weight"] = final / given.get("logits_scaling", 1.0)
    return weights


def _stack_experts(tensors: Weights, count: int, who: str) -> None:
    """Stacks the three matrices that most checkpoints have for each expert, in place."""
    for layer in [found[1] for key in tensors if (found := _ONE_EXPERT.fullmatch(key))]:
        for stack, parts in ("gate_up_proj", ("gate", "up")), ("down_proj", ("down",)):
            keys = [f"{layer}.{e}.{part}_proj.weight" for e in range(count) for part in parts]
            require_match(keys, tensors.keys() & keys, who)
            require(
                len({tensors[key].shape for key in keys}) == 1,
                f"{who} has experts of several sizes in {layer}",
            )
            joined = torch.cat([tensors.pop(key) for key in keys])
            tensors[f"{layer}.{stack}"] = joined.unflatten(0, (count, -1))


def their_weights(weights: Weights, kind: str) -> Weights:
    """Returns the weights of a one-stage model without loops, as released files name them."""
    theirs = {}
    for ours, weight in weights.items():
        key = renamed(ours, _NAMES)
        key = key if key.startswith("lm_head") else f"model.{key}"
        if weight.ndim < 3:
            theirs[key] = weight
            continue
        layer, _, stack = key.rpartition(".")
        parts = stack.removesuffix("_proj").split("_")
        for number, expert in enumerate(weight.mT):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                theirs[f"{layer}.{number}.{part}_proj.weight"] = matrix
    return {renamed(key, _MIXTRAL if kind == "mixtral" else {}): w for key, w in theirs.items()}
