"""ModernBERT, which has pre-norm blocks, rotary positions, a gated MLP and sliding windows."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from loopfold.config.attention import Attention, Heads, Window
from loopfold.config.encoder import EncoderConfig, Head
from loopfold.config.feed_forward import MLP
from loopfold.config.model import ModelConfig
from loopfold.config.stage import MAX_BLOCKS, Norm, StageConfig
from loopfold.errors import require, require_range
from loopfold.interop.families.encoders import EncoderFamily
from loopfold.interop.foreign_config import ForeignConfig, Keys, our_activation
from loopfold.interop.weights import Weights

FULL, SLIDING = "full_attention", "sliding_attention"
_JOINED = {"attn.Wqkv": ("attn.q", "attn.k", "attn.v"), "mlp.Wi": ("mlp.gate", "mlp.up")}
_ROTARY_KEYS = Keys(honoured="rope_theta", required={"rope_type": "default"})


def _config(theirs: ForeignConfig, head: Head | None) -> ModelConfig:
    """Makes a stage of each run of blocks that attend alike, and one of the first block."""
    layers, every = theirs["num_hidden_layers"], theirs["global_attn_every_n_layers"]
    require_range("num_hidden_layers", layers, 1, MAX_BLOCKS)
    kinds = theirs.get("layer_types") or [SLIDING if n % every else FULL for n in range(layers)]
    require(
        set(kinds) <= {FULL, SLIDING} and len(kinds) == layers, "its layer_types are not supported"
    )
    norm = Norm(kind="layer", placement="pre", eps=theirs["norm_eps"])
    mlp = MLP(
        hidden=theirs["intermediate_size"],
        activation=our_activation(theirs["hidden_act"]),
        gated=True,
        bias=theirs["mlp_bias"],
    )
    stages = [
        StageConfig(attention=_attention(theirs, kind), feed_forward=mlp, norm=norm)
        for kind in kinds
    ]
    stages[0] = replace(stages[0], normalises_attention=False)
    runs = [(stage, len(list(run))) for stage, run in groupby(stages)]
    pools = head and head.task in ("classify", "regress", "choose")
    return ModelConfig(
        layout="-".join(str(blocks) for _, blocks in runs),
        width=theirs["hidden_size"],
        vocab_size=theirs["vocab_size"],
        context=theirs["max_position_embeddings"],
        stages=tuple(stage for stage, _ in runs),
        final_norm=norm,
        embed_scale=1.0,
        init="bert",
        encoder=EncoderConfig(
            head=head,
            embed_norm=norm,
            embed_dropout=theirs["embedding_dropout"],
            summary="mean" if pools and theirs["classifier_pooling"] == "mean" else "first",
        ),
    )


def _attention(theirs: ForeignConfig, kind: str) -> Heads:
    base = theirs["global_rope_theta" if kind == FULL else "local_rope_theta"]
    rotary = theirs.get("rope_parameters", {}).get(kind) or {}
    shared: dict[str, Any] = {
        "heads": theirs["num_attention_heads"],
        "query_key_norm": False,
        "rotary_base": _ROTARY_KEYS.check(rotary, "rope_parameters").get("rope_theta", base),
        "dropout": theirs["attention_dropout"],
    }
    if kind == FULL:
        return Attention(**shared)
    return Window(span=theirs["local_attention"] // 2 + 1, **shared)


def _split(tensors: Weights, config: ModelConfig) -> Weights:
    """Splits the fused matrices, and adds zeros for the biases that only our modules have."""
    split: Weights = {}
    for key, tensor in tensors.items():
        joined = next((name for name in _JOINED if f".{name}." in key), "")
        if joined:
            parts = zip(_JOINED[joined], tensor.tensor_split(len(_JOINED[joined])), strict=True)
            split |= {key.replace(joined, name): part for name, part in parts}
            continue
        split[key] = tensor
        if key.endswith(("norm.weight", "head.dense.weight")):
            bias = key.removesuffix("weight") + "bias"
            split[bias] = tensors.get(bias, torch.zeros(len(tensor)))
    if config.encoder and config.encoder.head and config.encoder.head.task == "masked":
        split.setdefault("decoder.bias", torch.zeros(config.vocab_size))
    return split


def _join(tensors: Weights, config: ModelConfig) -> Weights:
    joined = dict(tensors)
    for name, (first, *others) in _JOINED.items():
        for key in (key for key in tensors if f".{first}." in key):
            parts = [joined.pop(key.replace(first, part)) for part in (first, *others)]
            joined[key.replace(first, name)] = torch.cat(parts)
    return joined


_HIDDEN = {"hidden": "head.dense", "norm": "head.norm"}
_HEAD = _HIDDEN | {"output": "classifier"}
MODERNBERT = EncoderFamily(
    prefix="model.",
    keys=Keys(
        honoured="hidden_size num_hidden_layers num_attention_heads intermediate_size norm_eps "
        "hidden_activation mlp_bias attention_dropout embedding_dropout layer_types "
        "local_attention global_attn_every_n_layers global_rope_theta local_rope_theta "
        "rope_parameters classifier_pooling classifier_dropout classifier_activation",
        # The weights show which biases there are. Early files have keys that nothing reads.
        harmless="norm_bias classifier_bias decoder_bias cls_token_id deterministic_flash_attn "
        "initializer_cutoff_factor reference_compile repad_logits_with_grad sparse_prediction "
        "sparse_pred_ignore_index layer_norm_eps",
        required={"attention_bias": False, "rope_scaling": None},
        assumed={"mlp_dropout": 0},
    ),
    defaults={
        **{"hidden_act": "gelu", "norm_eps": 1e-5, "max_position_embeddings": 8192},
        **{"global_attn_every_n_layers": 3, "local_attention": 128, "mlp_bias": False},
        **{"global_rope_theta": 160_000.0, "local_rope_theta": 10_000.0},
        **{"classifier_pooling": "cls", "classifier_activation": "gelu"},
        **dict.fromkeys(["attention_dropout", "embedding_dropout", "hidden_dropout_prob"], 0.0),
    },
    config=_config,
    inputs={"embedding": "embeddings.tok_embeddings", "norm": "embeddings.norm"},
    layer=lambda config, stage, block: (
        f"layers.{sum(s.blocks for s in config.shapes[:stage]) + block}."
    ),
    block={
        **{f"attention.{name}": f"attn.{name[0]}" for name in ("query", "key", "value")},
        **{"attention.output": "attn.Wo", "attention_norm": "attn_norm"},
        **{"feed_forward.gate": "mlp.gate", "feed_forward.up": "mlp.up"},
        **{"feed_forward.down": "mlp.Wo", "feed_forward_norm": "mlp_norm"},
    },
    heads={
        **dict.fromkeys(["classify", "choose", "tag", "answer"], _HEAD),
        "masked": _HIDDEN | {"bias": "decoder.bias"},
    },
    synonyms={"hidden_act": "hidden_activation"},
    final_norm="final_norm",
    split=_split,
    join=_join,
)
