"""Llama and its relatives as a language model of ours: a config and a mapping of keys."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loopfold.config.attention import Attention
from loopfold.config.feed_forward import MLP
from loopfold.config.model import ModelConfig
from loopfold.config.records import convert
from loopfold.config.stage import Norm, StageConfig
from loopfold.errors import require
from loopfold.interop.families import Settings, activation_of
from loopfold.interop.vocabularies import optional_json, read_tokenizer
from loopfold.interop.weights import names_of, require_match
from loopfold.models.language import LanguageModel

_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
TYPES: dict[str, Settings] = {
    "llama": _DEFAULTS | {"max_position_embeddings": 2048},
    "mistral": _DEFAULTS | {"max_position_embeddings": 131_072, "sliding_window": 4096},
    "qwen2": _DEFAULTS | {"max_position_embeddings": 32_768},
}
_NAMES = {
    "input.embedding": "embed_tokens",
    "trunk.stages.0.blocks": "layers",
    "trunk.norm": "norm",
    "head.": "lm_head.",
    "attention_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    **{f"attention.{p}": f"self_attn.{p[0]}_proj" for p in ("query", "key", "value", "output")},
    **{f"feed_forward.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def read_config(given: Settings, folder: Path) -> ModelConfig:
    theirs = {**TYPES[given["model_type"]], **given}
    architecture = (theirs.get("architectures") or ["ForCausalLM"])[0]
    require(
        architecture.endswith("ForCausalLM"),
        f"{architecture} is not supported; its name must end in ForCausalLM",
    )
    _require_supported(theirs)
    norm, heads = Norm(eps=theirs["rms_norm_eps"]), theirs["num_attention_heads"]
    attention = Attention(
        heads=heads,
        head_size=theirs.get("head_dim") or theirs["hidden_size"] // heads,
        key_heads=theirs.get("num_key_value_heads"),
        bias=theirs["model_type"] == "qwen2" or theirs.get("attention_bias", False),
        rotary_base=_rotary(theirs)["rope_theta"],
        query_key_norm=False,
        dropout=theirs.get("attention_dropout") or 0.0,
    )
    feed_forward = MLP(
        hidden=theirs["intermediate_size"],
        activation=activation_of(theirs),
        gated=True,
        bias=theirs.get("mlp_bias", False),
    )
    ends = _end_tokens(theirs, folder)
    return ModelConfig(
        layout=str(theirs["num_hidden_layers"]),
        width=theirs["hidden_size"],
        vocab_size=theirs["vocab_size"],
        context=theirs["max_position_embeddings"],
        stages=(StageConfig(attention=attention, feed_forward=feed_forward, norm=norm),),
        final_norm=norm,
        embed_scale=1.0,
        tied_head=theirs.get("tie_word_embeddings", False),
        init="gpt2",
        start_token=_start_token(folder),
        end_token=ends[0] if ends else None,
        stop_tokens=ends[1:],
    )


def _rotary(theirs: Settings) -> dict[str, Any]:
    """Older configs have the base at the top, and call the rest rope_scaling."""
    top = {name: theirs[name] for name in ("rope_theta", "partial_rotary_factor") if name in theirs}
    return top | (theirs.get("rope_parameters") or {}) | (theirs.get("rope_scaling") or {})


def _require_supported(theirs: Settings) -> None:
    rotary = _rotary(theirs)
    for kind in (rotary.get("rope_type"), rotary.get("type")):
        require(
            kind in (None, "default"),
            f"the rotary scaling {kind!r:.40} (rope_scaling or rope_parameters) is not supported",
        )
    slides = theirs["model_type"] == "mistral" or theirs.get("use_sliding_window")
    window = theirs.get("sliding_window") if slides else None
    lacking = {
        "partial_rotary_factor": rotary.get("partial_rotary_factor") not in (None, 1),
        "rope_interleaved": theirs.get("rope_interleaved"),
        "sliding_window": window and window < theirs["max_position_embeddings"],
        "quantization_config": theirs.get("quantization_config"),
    }
    for name, used in lacking.items():
        require(not used, f"the option {name} is not supported")


def _end_tokens(theirs: Settings, folder: Path) -> tuple[int, ...]:
    ends = optional_json(folder / "generation_config.json").get("eos_token_id")
    ends = theirs.get("eos_token_id") if ends is None else ends
    ids = () if ends is None else convert(tuple[int, ...], ends, "eos_token_id")
    return tuple(token for token in ids if 0 <= token < theirs["vocab_size"])


def _start_token(folder: Path) -> int | None:
    """The BOS token, if the tokenizer puts one before a text."""
    last = json.loads(read_tokenizer(folder) or "{}").get("post_processor") or {}
    for step in last.get("processors", [last]):
        if first := step.get("single", [{}])[0].get("SpecialToken"):
            return step["special_tokens"][first["id"]]["ids"][0]
    return None


def _their_name(ours: str) -> str:
    for part, theirs in _NAMES.items():
        ours = ours.replace(part, theirs)
    return ours


def read_weights(
    tensors: dict[str, Tensor], given: Settings, config: ModelConfig, name: object
) -> dict[str, Tensor]:
    tensors = {
        key.removeprefix("model."): tensor
        for key, tensor in tensors.items()
        if not key.endswith("rotary_emb.inv_freq")
    }
    if config.tied_head and (head := tensors.pop("lm_head.weight", None)) is not None:
        require(
            torch.equal(head, tensors.setdefault("embed_tokens.weight", head)),
            f"{name} has tie_word_embeddings, but its lm_head differs from its embeddings",
        )
    names = {ours: _their_name(ours) for ours in names_of(LanguageModel, config)}
    if given["model_type"] == "qwen2":  # its output projection has no bias, and ours needs one
        zeros = torch.zeros(config.width)
        tensors = {key: zeros for key in names.values() if key.endswith("o_proj.bias")} | tensors
    require_match(names.values(), tensors, f"{name}, as a {given['model_type']} model,")
    return {ours: tensors[key] for ours, key in names.items()}
