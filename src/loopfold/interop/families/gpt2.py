"""GPT-2: its config as ours, and its weights to and from ours."""

from pathlib import Path

import torch
from torch import Tensor

from loopfold.config.attention import Attention
from loopfold.config.feed_forward import MLP
from loopfold.config.model import ModelConfig
from loopfold.config.stage import Norm, StageConfig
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

_DEFAULTS: ForeignConfig = {
    **{"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12},
    **{"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "eos_token_id": 50256},
    **{"resid_pdrop": 0.1, "attn_pdrop": 0.1, "tie_word_embeddings": True},
}
_KEYS = Keys(
    honoured=" ".join([*_DEFAULTS, "n_inner"]),
    harmless="n_ctx embd_pdrop reorder_and_upcast_attn summary_type summary_use_proj n_special "
    "summary_activation summary_proj_to_labels summary_first_dropout predict_special_tokens",
    required={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "quantization_config": None,
    },
)
_JOINED = "query", "key", "value"  # GPT-2 stores these as one matrix
_NAMES = {
    "input.embedding": "wte",
    "input.positions": "wpe",
    "trunk.stages.0.blocks": "h",
    "trunk.norm": "ln_f",
    "head.": "lm_head.",
    "attention_norm": "ln_1",
    "feed_forward_norm": "ln_2",
    **{f"attention.{part}": "attn.c_attn" for part in _JOINED},
    "attention.output": "attn.c_proj",
    "feed_forward.up": "mlp.c_fc",
    "feed_forward.down": "mlp.c_proj",
}


def read_config(given: ForeignConfig, folder: Path) -> tuple[ModelConfig, str | None]:
    theirs = {**_DEFAULTS, **(ANY_MODEL | GENERATION | _KEYS).check(given, CONFIG)}
    require_architecture(theirs, "LMHeadModel")
    norm = Norm(kind="layer", eps=theirs["layer_norm_epsilon"])
    tokenizer = read_tokenizer(folder, "gpt2")
    activation = our_activation(theirs["activation_function"])
    stage = StageConfig(
        attention=Attention(
            heads=theirs["n_head"],
            bias=True,
            rotary=0,
            query_key_norm=False,
            dropout=theirs["attn_pdrop"],
        ),
        feed_forward=MLP(hidden=theirs.get("n_inner"), activation=activation, bias=True),
        norm=norm,
        dropout=theirs["resid_pdrop"],
    )
    config = ModelConfig(
        layout=str(theirs["n_layer"]),
        width=theirs["n_embd"],
        vocab_size=theirs["vocab_size"],
        context=theirs["n_positions"],
        stages=(stage,),
        final_norm=norm,
        embed_scale=1.0,
        learned_positions=True,
        tied_head=theirs["tie_word_embeddings"],
        init="gpt2",
        start_token=tokenizer.start_token(),
        prefix_token=tokenizer.prefix_token,
        **generation_fields(theirs, folder),
    )
    return config, tokenizer.json


def read_weights(
    tensors: Weights, given: ForeignConfig, config: ModelConfig, name: Path
) -> Weights:
    tensors = {
        key.removeprefix("transformer."): tensor
        for key, tensor in tensors.items()
        if not key.endswith((".attn.bias", ".attn.masked_bias"))  # the causal mask
    }
    drop_tied_head(tensors, "wte.weight", config, name)
    names = {ours: renamed(ours, _NAMES) for ours in names_of(LanguageModel, config)}
    require_match(names.values(), tensors, f"{name}, as a gpt2 model,")
    weights = {}
    for ours, key in names.items():
        weight, part = _transposed(key, tensors[key]), ours.split(".")[-2]
        weights[ours] = weight.tensor_split(3)[_JOINED.index(part)] if part in _JOINED else weight
    return weights


def their_weights(weights: Weights) -> Weights:
    """Returns GPT-2's weights for those of a model of ours that has one stage and no loops."""
    parts: dict[str, list[Tensor]] = {}
    for ours, weight in weights.items():  # in the order of `_JOINED`
        parts.setdefault(renamed(ours, _NAMES), []).append(weight)
    return {
        key if key.startswith("lm_head") else f"transformer.{key}": _transposed(key, torch.cat(own))
        for key, own in parts.items()
    }


def _transposed(key: str, weight: Tensor) -> Tensor:
    """Transposes a block's matrix, which GPT-2 stores as [inputs, outputs]."""
    return weight.T if key.startswith("h.") and weight.ndim == 2 else weight
