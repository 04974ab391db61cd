"""transformers' encoders as ours: for each family, a config and a mapping of keys."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from loopfold.config.attention import Attention, Relative
from loopfold.config.encoder import EncoderConfig, Head, HeadKind
from loopfold.config.feed_forward import MLP
from loopfold.config.layout import MAX_BLOCKS
from loopfold.config.model import ModelConfig
from loopfold.config.presets.funnel import funnel_layout
from loopfold.config.records import convert
from loopfold.config.stage import Loop, Norm, StageConfig
from loopfold.errors import require, require_range

Settings = Mapping[str, Any]  # their config.json, over the family's defaults
Names = dict[str, str]  # from our module or weight to theirs

_ACTIVATIONS = {
    **{name: name for name in ("gelu", "relu", "silu")},
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh"),
    "swish": "silu",
}


class Family(NamedTuple):
    prefix: str  # of the encoder's keys, under a head
    defaults: Settings
    config: Callable[[Settings, Head | None], ModelConfig]
    inputs: Names
    layer: Callable[[ModelConfig, int, int], str]  # the prefix of a stage's block
    block: Names
    heads: dict[str, Names]  # by task. With a "hidden" the head has a hidden layer
    activation: str = "tanh"  # of the hidden layer of a head for whole texts
    synonyms: Mapping[str, str] = {}  # its names for BERT's settings


def head_of(family: Family, task: HeadKind, theirs: Settings, labels: tuple[str, ...]) -> Head:
    names = family.heads["classify" if task == "regress" else task]
    pretrains = task in ("masked", "replaced")
    rates = [theirs.get(name) for name in ("classifier_dropout", "classifier_dropout_prob")]
    if task in ("classify", "regress", "choose"):
        rates.append(theirs.get("seq_classif_dropout"))
    dropout = next((rate for rate in rates if rate is not None), theirs["hidden_dropout_prob"])
    activation: Any = activation_of(theirs) if pretrains else family.activation
    return Head(
        task=task,
        labels=labels if task in ("classify", "tag") else (),
        activation=activation if "hidden" in names else None,
        dropout=0 if pretrains else dropout,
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
    """RoBERTa's positions begin after its padding id."""
    return theirs["pad_token_id"] + 1 if "roberta" in theirs["model_type"] else 0


def _bert(theirs: Settings, head: Head | None, layout: str | None = None) -> ModelConfig:
    for name, plain in {"position_embedding_type": "absolute", "is_decoder": False}.items():
        require(theirs.get(name, plain) == plain, f"{name} {theirs.get(name)} is not supported")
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
    return _bert(theirs, head, "-".join(stages))


def _funnel(theirs: Settings, head: Head | None) -> ModelConfig:
    sizes = convert(tuple[int, ...], theirs["block_sizes"], "block_sizes")
    repeats = theirs.get("block_repeats") or [1] * len(sizes)
    blocks = [f"{size}{f'x{n}' * (n > 1)}" for size, n in zip(sizes, repeats, strict=True)]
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
    )
    layout = funnel_layout(blocks, theirs["num_decoder_layers"] * decodes)
    config = _model(theirs, layout, attention, encoder)
    stage = replace(config.stages[0], loop=Loop(order="aabbcc"), pool=theirs["pooling_type"])
    return replace(config, stages=(stage,))


def _funnel_layer(config: ModelConfig, stage: int, block: int) -> str:
    decodes = stage > 0 and config.shapes[stage].stride == 1
    return f"decoder.layers.{block}." if decodes else f"encoder.blocks.{stage}.{block}."


def _block(*theirs: str) -> Names:
    ours = [f"attention.{name}" for name in ("query", "key", "value", "output")]
    ours += ["attention_norm", "feed_forward.up", "feed_forward.down", "feed_forward_norm"]
    return dict(zip(ours, theirs, strict=True))


def _heads(hidden: str, output: str, **others: Names) -> dict[str, Names]:
    whole = {"hidden": hidden, "output": output}
    usual = {"tag": {"output": "classifier"}, "answer": {"output": "qa_outputs"}}
    return {"classify": whole, "choose": whole, **usual, **others}


def _masked(hidden: str, norm: str, bias: str) -> Names:
    return {"hidden": hidden, "norm": norm, "bias": bias}


_DEFAULTS = {
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
}
_INPUTS = {
    "embedding": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "projection": "encoder.embedding_hidden_mapping_in",
}
_BERT = Family(
    "bert.",
    _DEFAULTS,
    _bert,
    _INPUTS,
    lambda config, stage, block: f"encoder.layer.{block}.",
    _block(
        *("attention.self.query", "attention.self.key", "attention.self.value"),
        *("attention.output.dense", "attention.output.LayerNorm"),
        *("intermediate.dense", "output.dense", "output.LayerNorm"),
    ),
    _heads(
        "pooler.dense",
        "classifier",
        masked=_masked(
            "cls.predictions.transform.dense",
            "cls.predictions.transform.LayerNorm",
            "cls.predictions.bias",
        ),
    ),
)
_ROBERTA = _BERT._replace(
    prefix="roberta.",
    defaults=_DEFAULTS | {"pad_token_id": 1},
    heads=_heads(
        "classifier.dense",
        "classifier.out_proj",
        choose=_BERT.heads["choose"],
        masked=_masked("lm_head.dense", "lm_head.layer_norm", "lm_head.bias"),
    ),
)
_DISTILBERT = Family(
    "distilbert.",
    _DEFAULTS | {"type_vocab_size": 0, "seq_classif_dropout": 0.2},
    _bert,
    _INPUTS,
    lambda config, stage, block: f"transformer.layer.{block}.",
    _block(
        *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
        *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
    ),
    _heads(
        "pre_classifier",
        "classifier",
        masked=_masked("vocab_transform", "vocab_layer_norm", "vocab_projector.bias"),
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
_ALBERT = Family(
    "albert.",
    _DEFAULTS | {"hidden_act": "gelu_new", "num_hidden_groups": 1, "inner_group_num": 1},
    _albert,
    _INPUTS,
    lambda config, stage, block: f"encoder.albert_layer_groups.{stage}.albert_layers.{block}.",
    _block(
        *("attention.query", "attention.key", "attention.value", "attention.dense"),
        *("attention.LayerNorm", "ffn", "ffn_output", "full_layer_layer_norm"),
    ),
    _heads(
        "pooler",
        "classifier",
        masked=_masked("predictions.dense", "predictions.LayerNorm", "predictions.bias"),
    ),
)
_FUNNEL = Family(
    "funnel.",
    _DEFAULTS
    | {"hidden_act": "gelu_new", "layer_norm_eps": 1e-9, "num_decoder_layers": 2}
    | {"pooling_type": "mean", "separate_cls": True, "truncate_seq": True, "pool_q_only": True},
    _funnel,
    _INPUTS | {"norm": "embeddings.layer_norm"},
    _funnel_layer,
    _block(
        *("attention.q_head", "attention.k_head", "attention.v_head", "attention.post_proj"),
        *("attention.layer_norm", "ffn.linear_1", "ffn.linear_2", "ffn.layer_norm"),
    )
    | {
        "attention.distance.weight": "attention.r_kernel",
        "attention.content_bias": "attention.r_w_bias",
        "attention.distance_bias": "attention.r_r_bias",
        "attention.type_bias": "attention.r_s_bias",
        "attention.other_type": "attention.seg_embed",
        "attention.same_type": "attention.seg_embed",
    },
    _heads(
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
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
