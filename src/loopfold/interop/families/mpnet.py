"""MPNet: RoBERTa's encoder, with one table of biases by distance for all its blocks."""

from dataclasses import replace

import torch
from torch import Tensor

from loopfold.config.attention import DistanceBias
from loopfold.config.encoder import Head
from loopfold.config.model import ModelConfig
from loopfold.interop.families.bert import ROBERTA, Weights, bert_config, block_names
from loopfold.interop.foreign_config import Keys, Settings

BUCKETS, TABLE = 32, "encoder.relative_attention_bias.weight"


def _config(theirs: Settings, head: Head | None) -> ModelConfig:
    config = bert_config(theirs, head)
    attention = DistanceBias(
        heads=theirs["num_attention_heads"], dropout=theirs["attention_probs_dropout_prob"]
    )
    return replace(config, stages=(replace(config.stages[0], attention=attention),))


def _buckets() -> Tensor:
    """For each distance. Half are for each side: eight exact ones, and eight that widen."""
    reach, exact = DistanceBias.reach, BUCKETS // 4
    ahead = torch.arange(-reach, reach + 1, device="cpu")
    far = exact + ((ahead.abs() / exact).clamp_min(1).log2() * 2).long()  # each is √2 times as wide
    return ahead.abs().where(ahead.abs() < exact, far.clamp_max(2 * exact - 1)) + 2 * exact * (
        ahead > 0
    )


def _split(tensors: Weights, config: ModelConfig) -> Weights:
    if (table := tensors.pop(TABLE, None)) is None:
        return tensors
    blocks = range(config.shapes[0].blocks)
    return tensors | {f"encoder.layer.{n}.table": table[_buckets()].T for n in blocks}


def _join(tensors: Weights, config: ModelConfig) -> Weights:
    by_distance = tensors["encoder.layer.0.table"]
    table = by_distance.new_zeros(BUCKETS, len(by_distance)).index_put((_buckets(),), by_distance.T)
    return {key: one for key, one in tensors.items() if not key.endswith(".table")} | {TABLE: table}


MPNET = ROBERTA._replace(
    prefix="mpnet.",
    keys=ROBERTA.keys.plus(
        Keys(required={"relative_attention_num_buckets": BUCKETS, "pad_token_id": 1})
    ),
    defaults={**ROBERTA.defaults, "type_vocab_size": 0},
    config=_config,
    block=block_names(
        attention=["attn.q", "attn.k", "attn.v", "attn.o"],
        feed_forward=["intermediate.dense", "output.dense"],
        norms=["attention.LayerNorm", "output.LayerNorm"],
    )
    | {"attention.table": "table"},
    split=_split,
    join=_join,
)
