"""transformers' encoders as ours: for each family, a config and a mapping of keys."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from loopfold.config.attention import Attention, Relative
from loopfold.config.encoder import EncoderConfig, Head, HeadKind
from loopfold.config.feed_forward import MLP
from loopfold.config.model import ModelConfig
from loopfold.config.presets import funnel_layout
from loopfold.config.records import convert
from loopfold.config.stage import MAX_BLOCKS, Loop, Norm, StageConfig
from loopfold.errors import require, require_range
from loopfold.interop.foreign_config import Keys, Settings

Names = dict[str, str]  # from our name for a module or weight to theirs
Weights = dict[str, Any]

MULTI_LABEL = "multi_label_classification"
_ACTIVATIONS = {
    **{name: name for name in ("gelu", "relu", "silu")},
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh"),
    "swish": "silu",
}


class Family(NamedTuple):
    prefix: str  # of the encoder's keys in a checkpoint that has a head
    keys: Keys  # of its config.json, besides those of any encoder
    defaults: Settings
    config: Callable[[Settings, Head | None], ModelConfig]
    inputs: Names
    layer: Callable[[ModelConfig, int, int], str]  # the key prefix of a stage's block
    block: Names
    heads: dict[str, Names]  # by task; a head has a hidden layer if "hidden" is among its names
    activation: str = "tanh"  # in the hidden layer of a head for whole texts
    masked_activation: str | None = None  # in that of a masked head, if it is not the blocks'
    synonyms: Mapping[str, str] = {}  # from BERT's names for settings to this family's
    final_norm: str = ""
    # Between its tensors and those with one name for each of ours, where they differ.
    split: Callable[[Weights, ModelConfig], Weights] = lambda tensors, config: tensors
    join: Callable[[Weights, ModelConfig], Weights] = lambda tensors, config: tensors


def head_of(family: Family, task: HeadKind, theirs: Settings, labels: tuple[str, ...]) -> Head:
    names = family.heads["classify" if task == "regress" else task]
    pretrains = task in ("masked", "replaced")
    rates = [theirs.get(name) for name in ("classifier_dropout", "classifier_dropout_prob")]
    if task in ("classify", "regress", "choose"):
        rates.append(theirs.get("seq_classif_dropout"))
    if task == "answer":
        rates.append(theirs.get("qa_dropout"))
    dropout = next((rate for rate in rates if rate is not None), theirs["hidden_dropout_prob"])
    activation: Any = family.activation
    if "classifier_activation" in theirs:
        activation = activation_of({"hidden_act": theirs["classifier_activation"]})
    elif pretrains:
        activation = family.masked_activation or activation_of(theirs)
    return Head(
        task=task,
        labels=labels if task in ("classify", "tag") else (),
        activation=activation if "hidden" in names else None,
        dropout=0 if pretrains else dropout,
        multi_label=task == "classify" and theirs.get("problem_type") == MULTI_LABEL,
        norm="norm" in names and not pretrains,
    )


def activation_of(theirs: Settings) -> Any:
    name = str(theirs["hidden_act"])
    require(name in _ACTIVATIONS, f"the activation {name} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _model(
    theirs: Settings, layout: str, attention: Attention | Relative, encoder: EncoderConfig
) -> ModelConfig:
    norm = Norm(kind="layer", placement="post", eps=theirs["layer_norm_eps"])
    stage = StageConfig(
        attention=replace(attention, dropout=theirs["attention_probs_dropout_prob"]),
        feed_forward=MLP(
            hidden=theirs["intermediate_size"], activation=activation_of(theirs), bias=True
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


def position_offset(theirs: Settings) -> int:
    """RoBERTa's and MPNet's positions begin after the padding id."""
    return (
        theirs["pad_token_id"] + 1
        if theirs["model_type"] in ("roberta", "xlm-roberta", "mpnet")
        else 0
    )


def bert_config(theirs: Settings, head: Head | None, layout: str | None = None) -> ModelConfig:
    attention = Attention(
        heads=theirs["num_attention_heads"], bias=True, rotary=0, query_key_norm=False
    )
    encoder = EncoderConfig(
        head=head,
        token_types=theirs["type_vocab_size"],
        embed_width=theirs["embedding_size"] if layout else None,
    )
    return _model(theirs, layout or str(theirs["num_hidden_layers"]), attention, encoder)


def _albert(theirs: Settings, head: Head | None) -> ModelConfig:
    layers, groups = theirs["num_hidden_layers"], theirs["num_hidden_groups"]
    require_range("num_hidden_layers", layers, 1, MAX_BLOCKS)
    runs = groupby(int(layer / (layers / groups)) for layer in range(layers))
    stages = (f"{theirs['inner_group_num']}x{len(list(run))}" for _, run in runs)
    return bert_config(theirs, head, "-".join(stages))


def _funnel(theirs: Settings, head: Head | None) -> ModelConfig:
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
    config = _model(theirs, layout, attention, encoder)
    stage = replace(config.stages[0], loop=Loop(order="aabbcc"), pool=theirs["pooling_type"])
    return replace(config, stages=(stage,))


def _funnel_layer(config: ModelConfig, stage: int, block: int) -> str:
    decodes = stage > 0 and config.shapes[stage].stride == 1
    return f"decoder.layers.{block}." if decodes else f"encoder.blocks.{stage}.{block}."


def block_names(attention: list[str], feed_forward: list[str], norms: list[str]) -> Names:
    """From their names for query, key, value and output; up and down; and the two norms."""
    ours = [f"attention.{name}" for name in ("query", "key", "value", "output")]
    ours += ["feed_forward.up", "feed_forward.down", "attention_norm", "feed_forward_norm"]
    theirs = [f"attention.{name}" for name in attention] + feed_forward + norms
    return dict(zip(ours, theirs, strict=True))


def _heads(hidden: str, output: str, **others: Names) -> dict[str, Names]:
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
BERT = Family(
    prefix="bert.",
    keys=_BERT_KEYS,
    defaults=_DEFAULTS,
    config=bert_config,
    inputs={
        "embedding": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "types": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
        "projection": "encoder.embedding_hidden_mapping_in",
    },
    layer=lambda config, stage, block: f"encoder.layer.{block}.",
    block=block_names(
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
ROBERTA = BERT._replace(
    prefix="roberta.",
    keys=_BERT_KEYS.plus(Keys(honoured="pad_token_id")),
    masked_activation="gelu",
    defaults=_DEFAULTS | {"pad_token_id": 1},
    heads=_heads(
        "classifier.dense",
        "classifier.out_proj",
        choose=BERT.heads["choose"],
        masked=_masked("lm_head.", "dense", "layer_norm", "bias"),
    ),
)
_DISTILBERT = BERT._replace(
    prefix="distilbert.",
    keys=Keys(
        honoured="dim n_layers n_heads hidden_dim activation dropout attention_dropout "
        "seq_classif_dropout qa_dropout",
        harmless="sinusoidal_pos_embds tie_weights_",  # the sinusoids are among the weights
    ),
    defaults=_DEFAULTS | {"type_vocab_size": 0, "seq_classif_dropout": 0.2},
    layer=lambda config, stage, block: f"transformer.layer.{block}.",
    block=block_names(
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
_ALBERT = BERT._replace(
    prefix="albert.",
    keys=_BERT_KEYS.plus(
        Keys(
            honoured="embedding_size num_hidden_groups inner_group_num classifier_dropout_prob",
            harmless="down_scale_factor gap_size net_structure_type num_memory_blocks",
        )
    ),
    defaults=_DEFAULTS | {"hidden_act": "gelu_new", "num_hidden_groups": 1, "inner_group_num": 1},
    config=_albert,
    layer=lambda _, stage, block: f"encoder.albert_layer_groups.{stage}.albert_layers.{block}.",
    block=block_names(
        attention=["query", "key", "value", "dense"],
        feed_forward=["ffn", "ffn_output"],
        norms=["attention.LayerNorm", "full_layer_layer_norm"],
    ),
    heads=_heads(
        "pooler", "classifier", masked=_masked("predictions.", "dense", "LayerNorm", "bias")
    ),
)
_FUNNEL = Family(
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
    config=_funnel,
    inputs=BERT.inputs | {"norm": "embeddings.layer_norm"},
    layer=_funnel_layer,
    block=block_names(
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
BERT_LIKE = {
    "albert": _ALBERT,
    "bert": BERT,
    "distilbert": _DISTILBERT,
    "funnel": _FUNNEL,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
}
