"""BERT and its relatives: RoBERTa, DistilBERT, ALBERT, MPNet and Funnel-Transformer.

Each relative is written as its differences from BERT.
"""

from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from loopfold.config.attention import Attention, DistanceBias, Relative
from loopfold.config.encoder import EncoderConfig, Head
from loopfold.config.feed_forward import MLP
from loopfold.config.model import ModelConfig
from loopfold.config.presets import funnel_layout
from loopfold.config.records import convert
from loopfold.config.stage import MAX_BLOCKS, Loop, Norm, StageConfig
from loopfold.errors import require_range
from loopfold.interop.families.encoders import EncoderFamily, Names, position_offset
from loopfold.interop.foreign_config import ForeignConfig, Keys, our_activation
from loopfold.interop.weights import Weights

_BUCKETS, _BIAS_TABLE = 32, "encoder.relative_attention_bias.weight"  # MPNet's


def _post_norm_config(
    theirs: ForeignConfig, layout: str, attention: Attention | Relative, encoder: EncoderConfig
) -> ModelConfig:
    norm = Norm(kind="layer", placement="post", eps=theirs["layer_norm_eps"])
    stage = StageConfig(
        attention=replace(attention, dropout=theirs["attention_probs_dropout_prob"]),
        feed_forward=MLP(
            hidden=theirs["intermediate_size"],
            activation=our_activation(theirs["hidden_act"]),
            bias=True,
        ),
        norm=norm,
        dropout=theirs["hidden_dropout_prob"],
    )
    return ModelConfig(
        layout=layout,
        width=theirs["hidden_size"],
        vocab_size=theirs["vocab_size"],
        context=theirs["max_position_embeddings"] - position_offset(theirs),
        stages=(stage,),
        final_norm=None,
        embed_scale=1.0,
        learned_positions=isinstance(attention, Attention),
        init="bert",
        encoder=replace(encoder, embed_norm=norm, embed_dropout=stage.dropout),
    )


def _bert_config(
    theirs: ForeignConfig, head: Head | None, layout: str | None = None
) -> ModelConfig:
    attention = Attention(
        heads=theirs["num_attention_heads"], bias=True, rotary=0, query_key_norm=False
    )
    encoder = EncoderConfig(
        head=head,
        token_types=theirs["type_vocab_size"],
        embed_width=theirs["embedding_size"] if layout else None,
    )
    return _post_norm_config(theirs, layout or str(theirs["num_hidden_layers"]), attention, encoder)


def _albert_config(theirs: ForeignConfig, head: Head | None) -> ModelConfig:
    """Each group of ALBERT's layers shares its weights, so it becomes a looped stage."""
    layers, groups = theirs["num_hidden_layers"], theirs["num_hidden_groups"]
    require_range("num_hidden_layers", layers, 1, MAX_BLOCKS)
    runs = groupby(int(layer / (layers / groups)) for layer in range(layers))
    stages = (f"{theirs['inner_group_num']}x{len(list(run))}" for _, run in runs)
    return _bert_config(theirs, head, "-".join(stages))


def _mpnet_config(theirs: ForeignConfig, head: Head | None) -> ModelConfig:
    """MPNet adds a bias for each distance, from one table that all its blocks share."""
    config = _bert_config(theirs, head)
    attention = DistanceBias(
        heads=theirs["num_attention_heads"], dropout=theirs["attention_probs_dropout_prob"]
    )
    return replace(config, stages=(replace(config.stages[0], attention=attention),))


def _mpnet_buckets() -> Tensor:
    """Returns each distance's row in the table. Each side has 8 exact rows and 8 that widen."""
    reach, exact = DistanceBias.reach, _BUCKETS // 4
    ahead = torch.arange(-reach, reach + 1, device="cpu")
    distance = ahead.abs()
    far = exact + ((distance / exact).clamp_min(1).log2() * 2).long()  # each is √2 times as wide
    return distance.where(distance < exact, far.clamp_max(2 * exact - 1)) + 2 * exact * (ahead > 0)


def _split_mpnet(tensors: Weights, config: ModelConfig) -> Weights:
    if (table := tensors.pop(_BIAS_TABLE, None)) is None:
        return tensors
    blocks = range(config.shapes[0].blocks)
    return tensors | {f"encoder.layer.{n}.table": table[_mpnet_buckets()].T for n in blocks}


def _join_mpnet(tensors: Weights, config: ModelConfig) -> Weights:
    biases = tensors["encoder.layer.0.table"]
    table = biases.new_zeros(_BUCKETS, len(biases)).index_put((_mpnet_buckets(),), biases.T)
    others = {key: tensor for key, tensor in tensors.items() if not key.endswith(".table")}
    return others | {_BIAS_TABLE: table}


def _funnel_config(theirs: ForeignConfig, head: Head | None) -> ModelConfig:
    sizes = convert(tuple[int, ...], theirs["block_sizes"], "block_sizes")
    repeats = theirs.get("block_repeats") or [1] * len(sizes)
    pairs = zip(sizes, repeats, strict=True)
    blocks = [f"{size}x{loops}" if loops > 1 else str(size) for size, loops in pairs]
    decodes = head.per_token if head else theirs["architectures"] != ["FunnelBaseModel"]
    attention = Relative(
        heads=theirs["n_head"],
        head_size=theirs["d_head"],
        sinusoid_dropout=theirs["hidden_dropout_prob"],
    )
    encoder = EncoderConfig(
        head=head,
        separate_cls=theirs["separate_cls"],
        query_only=theirs["pool_q_only"],
        truncate=theirs["truncate_seq"] and theirs["separate_cls"],
        padding="all",
        early_skip=decodes and repeats[0] > 1,
    )
    layout = funnel_layout(blocks, theirs["num_decoder_layers"] if decodes else 0)
    config = _post_norm_config(theirs, layout, attention, encoder)
    stage = replace(config.stages[0], loop=Loop(order="aabbcc"), pool=theirs["pooling_type"])
    return replace(config, stages=(stage,))


def _funnel_layer(config: ModelConfig, stage: int, block: int) -> str:
    decodes = stage > 0 and config.shapes[stage].stride == 1
    return f"decoder.layers.{block}." if decodes else f"encoder.blocks.{stage}.{block}."


def _block_names(attention: list[str], feed_forward: list[str], norms: list[str]) -> Names:
    """Takes their names for query, key, value and output; for up and down; and for the norms."""
    ours = [f"attention.{name}" for name in ("query", "key", "value", "output")]
    ours += ["feed_forward.up", "feed_forward.down", "attention_norm", "feed_forward_norm"]
    theirs = [f"attention.{name}" for name in attention] + feed_forward + norms
    return dict(zip(ours, theirs, strict=True))


def _heads(hidden: str, output: str, **others: Names) -> dict[str, Names]:
    """Takes their names for the two layers of a head for whole texts, and any unusual heads."""
    whole = {"hidden": hidden, "output": output}
    usual = {"tag": {"output": "classifier"}, "answer": {"output": "qa_outputs"}}
    return {"classify": whole, "choose": whole, **usual, **others}


def _masked(prefix: str, hidden: str, norm: str, bias: str) -> Names:
    return {"hidden": prefix + hidden, "norm": prefix + norm, "bias": prefix + bias}


_DEFAULTS = {
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
}
_BERT_KEYS = Keys(
    honoured="hidden_size num_hidden_layers num_attention_heads intermediate_size hidden_act "
    "layer_norm_eps type_vocab_size hidden_dropout_prob attention_probs_dropout_prob "
    "classifier_dropout",
    # These come from Google's first checkpoints, and nothing reads them.
    harmless="directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers "
    "pooler_size_per_head pooler_type",
)
_BERT = EncoderFamily(
    prefix="bert.",
    keys=_BERT_KEYS,
    defaults=_DEFAULTS,
    config=_bert_config,
    inputs={
        "embedding": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "types": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
        "projection": "encoder.embedding_hidden_mapping_in",
    },
    layer=lambda config, stage, block: f"encoder.layer.{block}.",
    block=_block_names(
        attention=["self.query", "self.key", "self.value", "output.dense"],
        feed_forward=["intermediate.dense", "output.dense"],
        norms=["attention.output.LayerNorm", "output.LayerNorm"],
    ),
    heads=_heads(
        "pooler.dense",
        "classifier",
        masked=_masked("cls.predictions.", "transform.dense", "transform.LayerNorm", "bias"),
    ),
)
_ROBERTA = replace(
    _BERT,
    prefix="roberta.",
    keys=_BERT_KEYS | Keys(honoured="pad_token_id"),
    masked_activation="gelu",
    defaults=_DEFAULTS | {"pad_token_id": 1},
    heads=_heads(
        "classifier.dense",
        "classifier.out_proj",
        choose=_BERT.heads["choose"],
        masked=_masked("lm_head.", "dense", "layer_norm", "bias"),
    ),
)
_DISTILBERT = replace(
    _BERT,
    prefix="distilbert.",
    keys=Keys(
        honoured="dim n_layers n_heads hidden_dim activation dropout attention_dropout "
        "seq_classif_dropout qa_dropout",
        harmless="sinusoidal_pos_embds tie_weights_",  # the sinusoids are among the weights
    ),
    defaults=_DEFAULTS | {"type_vocab_size": 0, "seq_classif_dropout": 0.2},
    layer=lambda config, stage, block: f"transformer.layer.{block}.",
    block=_block_names(
        attention=["q_lin", "k_lin", "v_lin", "out_lin"],
        feed_forward=["ffn.lin1", "ffn.lin2"],
        norms=["sa_layer_norm", "output_layer_norm"],
    ),
    heads=_heads(
        "pre_classifier",
        "classifier",
        masked=_masked("vocab_", "transform", "layer_norm", "projector.bias"),
    ),
    activation="relu",
    synonyms={
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
)
_ALBERT_KEYS = Keys(
    honoured="embedding_size num_hidden_groups inner_group_num classifier_dropout_prob",
    harmless="down_scale_factor gap_size net_structure_type num_memory_blocks",
)
_ALBERT = replace(
    _BERT,
    prefix="albert.",
    keys=_BERT_KEYS | _ALBERT_KEYS,
    defaults=_DEFAULTS | {"hidden_act": "gelu_new", "num_hidden_groups": 1, "inner_group_num": 1},
    config=_albert_config,
    layer=lambda _, stage, block: f"encoder.albert_layer_groups.{stage}.albert_layers.{block}.",
    block=_block_names(
        attention=["query", "key", "value", "dense"],
        feed_forward=["ffn", "ffn_output"],
        norms=["attention.LayerNorm", "full_layer_layer_norm"],
    ),
    heads=_heads(
        "pooler", "classifier", masked=_masked("predictions.", "dense", "LayerNorm", "bias")
    ),
)
_MPNET = replace(
    _ROBERTA,
    prefix="mpnet.",
    keys=_ROBERTA.keys
    | Keys(required={"relative_attention_num_buckets": _BUCKETS, "pad_token_id": 1}),
    defaults=_DEFAULTS | {"pad_token_id": 1, "type_vocab_size": 0},
    config=_mpnet_config,
    block=_block_names(
        attention=["attn.q", "attn.k", "attn.v", "attn.o"],
        feed_forward=["intermediate.dense", "output.dense"],
        norms=["attention.LayerNorm", "output.LayerNorm"],
    )
    | {"attention.table": "table"},
    split=_split_mpnet,
    join=_join_mpnet,
)
_FUNNEL = EncoderFamily(
    prefix="funnel.",
    keys=Keys(
        honoured="block_sizes block_repeats num_decoder_layers d_model n_head d_head d_inner "
        "hidden_act hidden_dropout attention_dropout layer_norm_eps pooling_type separate_cls "
        "truncate_seq pool_q_only",
        harmless="attention_type rel_attn_type initializer_std type_vocab_size",
        assumed={"activation_dropout": 0},
    ),
    defaults=_DEFAULTS
    | {"hidden_act": "gelu_new", "layer_norm_eps": 1e-9, "num_decoder_layers": 2}
    | {"pooling_type": "mean", "separate_cls": True, "truncate_seq": True, "pool_q_only": True},
    config=_funnel_config,
    inputs=_BERT.inputs | {"norm": "embeddings.layer_norm"},
    layer=_funnel_layer,
    block=_block_names(
        attention=["q_head", "k_head", "v_head", "post_proj"],
        feed_forward=["ffn.linear_1", "ffn.linear_2"],
        norms=["attention.layer_norm", "ffn.layer_norm"],
    )
    | {
        "attention.distance.weight": "attention.r_kernel",
        "attention.content_bias": "attention.r_w_bias",
        "attention.distance_bias": "attention.r_r_bias",
        "attention.type_bias": "attention.r_s_bias",
        "attention.other_type": "attention.seg_embed",
        "attention.same_type": "attention.seg_embed",
    },
    heads=_heads(
        "classifier.linear_hidden",
        "classifier.linear_out",
        masked={"bias": "lm_head.bias"},
        replaced={
            "hidden": "discriminator_predictions.dense",
            "output": "discriminator_predictions.dense_prediction",
        },
    ),
    synonyms={
        "hidden_size": "d_model",
        "intermediate_size": "d_inner",
        "hidden_dropout_prob": "hidden_dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
)
FAMILIES = {
    "albert": _ALBERT,
    "bert": _BERT,
    "distilbert": _DISTILBERT,
    "funnel": _FUNNEL,
    "mpnet": _MPNET,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
