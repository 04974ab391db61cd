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
from loopfold.interop.families import activation_of
from loopfold.interop.settings import (
    ANY_MODEL,
    GENERATION,
    Keys,
    Settings,
    read_settings,
    warn_of_ignored,
)
from loopfold.interop.vocabularies import read_vocabulary
from loopfold.interop.weights import names_of, require_match
from loopfold.models.folder import CONFIG, TOKENIZER
from loopfold.models.language import LanguageModel

_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
TYPES: dict[str, Settings] = {
    "llama": _DEFAULTS | {"max_position_embeddings": 2048},
    "mistral": _DEFAULTS | {"max_position_embeddings": 131_072},
    "qwen2": _DEFAULTS | {"max_position_embeddings": 32_768},
}
_KEYS = ANY_MODEL.plus(GENERATION).plus(
    Keys(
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
)
_OWN_KEYS = {
    "llama": Keys(honoured="attention_bias mlp_bias"),
    "mistral": Keys(honoured="sliding_window"),
    "qwen2": Keys(
        honoured="sliding_window use_sliding_window", harmless="max_window_layers layer_types"
    ),
}
_ROTARY_KEYS = Keys(honoured="rope_theta rope_type type", required={"partial_rotary_factor": 1})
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


def read_config(given: Settings, folder: Path) -> tuple[ModelConfig, str | None]:
    kind = given["model_type"]
    theirs = {**TYPES[kind], **_KEYS.plus(_OWN_KEYS[kind]).check(given, CONFIG)}
    architecture = (theirs.get("architectures") or ["ForCausalLM"])[0]
    require(
        architecture.endswith("ForCausalLM"),
        f"{architecture} is not supported; its name must end in ForCausalLM",
    )
    slides = kind == "mistral" or theirs.get("use_sliding_window")
    window = given.get("sliding_window", 4096) if slides else None
    require(
        not window or window >= theirs["max_position_embeddings"],
        f"sliding_window {window} is not supported",
    )
    norm, heads = Norm(eps=theirs["rms_norm_eps"]), theirs["num_attention_heads"]
    attention = Attention(
        heads=heads,
        head_size=theirs.get("head_dim") or theirs["hidden_size"] // heads,
        key_heads=theirs.get("num_key_value_heads"),
        bias=theirs["model_type"] == "qwen2" or theirs.get("attention_bias", False),
        rotary_base=_rotary_base(theirs),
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
    vocabulary = read_vocabulary(folder, kind)
    config = ModelConfig(
        layout=str(theirs["num_hidden_layers"]),
        width=theirs["hidden_size"],
        vocab_size=theirs["vocab_size"],
        context=theirs["max_position_embeddings"],
        stages=(StageConfig(attention=attention, feed_forward=feed_forward, norm=norm),),
        final_norm=norm,
        embed_scale=1.0,
        tied_head=theirs.get("tie_word_embeddings", False),
        init="gpt2",
        start_token=_start_token(vocabulary.json),
        prefix_token=vocabulary.prefix_token,
        end_token=ends[0] if ends else None,
        stop_tokens=ends[1:],
    )
    return config, vocabulary.json


def _rotary_base(theirs: Settings) -> Any:
    """As in transformers, the older rope_scaling replaces rope_parameters whole."""
    rotary = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    for kind in (rotary.get("rope_type"), rotary.get("type")):
        require(
            kind in (None, "default"),
            f"the rotary scaling {kind!r:.40} (rope_scaling or rope_parameters) is not supported",
        )
    return _ROTARY_KEYS.check(rotary, "rope_parameters").get("rope_theta", theirs["rope_theta"])


def _end_tokens(theirs: Settings, folder: Path) -> tuple[int, ...]:
    name = "generation_config.json"
    ends = GENERATION.check(read_settings(folder / name), name).get("eos_token_id")
    ends = theirs.get("eos_token_id") if ends is None else ends
    ids = () if ends is None else convert(tuple[int, ...], ends, "eos_token_id")
    return tuple(token for token in ids if 0 <= token < theirs["vocab_size"])


def _start_token(tokenizer_json: str | None) -> int | None:
    """The BOS token, if the tokenizer puts one before a text."""
    last = json.loads(tokenizer_json or "{}").get("post_processor") or {}
    for step in last.get("processors", [last]):
        if step.get("type") == "TemplateProcessing":
            first, *others = (item.get("SpecialToken") for item in step["single"])
            ids = step["special_tokens"][first["id"]]["ids"] if first else []
            added = [token["id"] for token in filter(None, others)] + ids[1:]
            warn_of_ignored(TOKENIZER, *(f"the added token {token}" for token in added))
            return ids[0] if ids else None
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
