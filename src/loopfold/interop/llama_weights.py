"""The weights of Llama and its relatives, to and from ours."""

import re

import torch
from torch import Tensor

from loopfold.config.attention import Heads
from loopfold.config.feed_forward import SoftmaxMoE
from loopfold.config.model import ModelConfig
from loopfold.errors import require
from loopfold.interop.settings import Settings
from loopfold.interop.weights import drop_tied_head, names_of, renamed, require_match
from loopfold.models.language import LanguageModel

Weights = dict[str, Tensor]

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


def read_weights(tensors: Weights, given: Settings, config: ModelConfig, name: object) -> Weights:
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
    """Most files have three matrices for each expert."""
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
    """From those of a flat model of one stage, under the names that released files have."""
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
