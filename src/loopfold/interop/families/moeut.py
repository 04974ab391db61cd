"""Reads a checkpoint of the MoEUT authors' library, or of their training code."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from loopfold.config.presets import MoeutSize, moeut_config
from loopfold.errors import LoopfoldError, require
from loopfold.interop.weights import Weights, read_tensors
from loopfold.models.folder import with_weights
from loopfold.models.language import LanguageModel

# Each row has our name for a weight, the library's and the training code's.
_OUTER = (
    ("input.embedding.weight", "embedding.weight", "embedding.weight"),
    ("trunk.norm.weight", "out_norm.weight", "out_norm.weight"),
    ("trunk.norm.bias", "out_norm.bias", "out_norm.bias"),
    ("head.weight", "lm_head.weight", "output.weight"),
    ("head.bias", "lm_head.bias", "output.bias"),
)
_BLOCK = (
    ("attention_norm.weight", "ln1.weight", "self_attn.norm.weight"),
    ("attention_norm.bias", "ln1.bias", "self_attn.norm.bias"),
    ("attention.query.weight", "attention.q.weight", "self_attn.projections.q"),
    ("attention.key.weight", "attention.k.weight", "self_attn.projections.k"),
    ("attention.value_experts", "attention.v", "self_attn.projections.v"),
    ("attention.output_experts", "attention.o", "self_attn.projections.o"),
    ("attention.value_router.weight", "attention.sel_v", "self_attn.selections.v"),
    ("attention.output_router.weight", "attention.sel_o", "self_attn.selections.o"),
    ("feed_forward_norm.weight", "ln2.weight", "pkm.norm.weight"),
    ("feed_forward_norm.bias", "ln2.bias", "pkm.norm.bias"),
    ("feed_forward.router.weight", "ffn.expert_sel", "pkm.expert_sel"),
    ("feed_forward.up", "ffn.keys", "pkm.keys"),
    ("feed_forward.down", "ffn.values", "pkm.values"),
)
_COUNTERS = ("pkm.iter", "pkm.kv_sel_counts_100")
_OUR_BLOCK = "trunk.stages.0.blocks.{}."


class _CodeBase(NamedTuple):
    column: int  # in the tables above
    block_prefix: str
    scales_embedding: bool


_SOURCES = _CodeBase(1, "transformer.layers.", False), _CodeBase(2, "unique_layers.", True)


def read_moeut(path: Path, depth: int, ff_active: int, attention_active: int) -> LanguageModel:
    """Returns the model. No weight's shape shows the depth or the numbers of active experts."""
    theirs = {k: value for k, value in read_tensors(path).items() if not k.endswith(_COUNTERS)}
    source = next((s for s in _SOURCES if any(k.startswith(s.block_prefix) for k in theirs)), None)
    if source is None:
        prefixes = " or ".join(s.block_prefix for s in _SOURCES)
        raise LoopfoldError(f"{path} is not a MoEUT checkpoint: no key starts with {prefixes}")
    in_blocks = (key for key in theirs if key.startswith(source.block_prefix))
    group = len({key.removeprefix(source.block_prefix).split(".")[0] for key in in_blocks})
    weights = _rename(theirs, source, group, path)
    try:
        _split_single_experts(weights, group)
        size = _measure(weights, depth, group, ff_active, attention_active)
    except (RuntimeError, ValueError, IndexError, ZeroDivisionError):
        raise LoopfoldError(f"{path} has MoEUT's keys, but not its shapes") from None
    config = moeut_config(size, _OUR_BLOCK.format(0) + "attention.value_router.weight" in weights)
    if not source.scales_embedding:
        config = replace(config, embed_scale=1.0)
    return with_weights(LanguageModel, config, weights, path)


def _rename(theirs: Weights, source: _CodeBase, group: int, path: Path) -> Weights:
    names = {row[source.column]: row[0] for row in _OUTER} | {
        f"{source.block_prefix}{g}.{row[source.column]}": _OUR_BLOCK.format(g) + row[0]
        for g in range(group)
        for row in _BLOCK
    }
    for key in names | theirs:
        require(key in names, f"{path} has the key {key}, which is no part of MoEUT")
        require(key in theirs or key.endswith(".sel_v"), f"{path} lacks the key {key}")
    return {names[key]: value for key, value in theirs.items()}


def _split_single_experts(weights: Weights, group: int) -> None:
    """Reshapes the plain linear maps that the library stores if each head has one expert."""
    for g in range(group):
        prefix = _OUR_BLOCK.format(g) + "attention."
        value, output = weights[prefix + "value_experts"], weights[prefix + "output_experts"]
        if value.ndim == 2:
            heads = len(weights[prefix + "output_router.weight"])
            weights[prefix + "value_experts"] = value.unflatten(0, (heads, -1)).mT
            weights[prefix + "output_experts"] = output.T.unflatten(0, (heads, -1))


def _measure(
    weights: Weights, depth: int, group: int, active: int, attention_active: int
) -> MoeutSize:
    block = _OUR_BLOCK.format(0)
    vocabulary, width = weights["input.embedding.weight"].shape
    experts, _, hidden = weights[block + "feed_forward.up"].shape
    all_experts, _, head_size = weights[block + "attention.value_experts"].shape
    heads = len(weights[block + "attention.query.weight"]) // head_size
    attention = heads, head_size, all_experts // heads
    return MoeutSize(
        depth, group, width, *attention, experts, active, attention_active, hidden, vocabulary
    )
