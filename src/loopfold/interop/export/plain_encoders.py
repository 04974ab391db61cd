"""Writes an encoder that has no folds as the model of transformers that its loops unroll to.

For each family in turn, it writes a config and reads it back as `load` would. The first family
whose config gives the same model is the one exported.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from loopfold.chat_template import TOKENIZER_CONFIG
from loopfold.config.attention import Heads, Window
from loopfold.config.encoder import EncoderConfig, Head
from loopfold.config.model import ModelConfig
from loopfold.config.stage import StageConfig
from loopfold.data.text.tokenizer import cut_side, read_backend
from loopfold.errors import LoopfoldError, require
from loopfold.files import write_text
from loopfold.interop.export.plain import MARK, visits
from loopfold.interop.families import ENCODERS
from loopfold.interop.families.encoders import MULTI_LABEL, TASKS, position_offset
from loopfold.interop.families.modernbert import FULL, SLIDING
from loopfold.interop.foreign_config import their_activation, write_foreign
from loopfold.interop.sentence_models import LAYERS, write_modules, write_sentence_files
from loopfold.interop.weights import Weights
from loopfold.models.encoder import Encoder
from loopfold.models.folder import write_files, write_weights
from loopfold.models.relayout import refitted, widened
from loopfold.models.stored import CONFIG, TOKENIZER, WEIGHTS

log = logging.getLogger(__name__)

SENTENCE_MODULE = "loopfold.SentenceModule"
_CLASSES = {  # in the order in which they are tried
    "distilbert": "DistilBert",
    "roberta": "Roberta",
    "bert": "Bert",
    "albert": "Albert",
    "mpnet": "MPNet",
    "modernbert": "ModernBert",
}
_TOKENS = {
    "pad_token": ("[PAD]", "<pad>", "<|endoftext|>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>", "<cls>"),
    "sep_token": ("[SEP]", "</s>", "<sep>"),
    "mask_token": ("[MASK]", "<mask>"),
}


def write_folder(model: Encoder, folder: Path) -> str:
    """Returns the name of transformers' class. It refuses a model that no standard one equals."""
    return _write(*_standard_form(model), folder)


def write_embedder(model: Encoder, folder: Path) -> str:
    """Does as `write_folder`, but an embedder with no standard form becomes a `SentenceModule`."""
    if model.encoder_config.task_head():
        return write_folder(model, folder)
    if model.encoder_config.head:  # that of its pretraining
        headless = replace(model.config, encoder=replace(model.encoder_config, head=None))
        model = refitted(model, headless, keep_head=False)
    try:
        form = _standard_form(model)
    except LoopfoldError:
        write_files(model, model.state_dict(), folder)
        write_modules([SENTENCE_MODULE], model.encoder_config, folder)
        return SENTENCE_MODULE
    return _write(*form, folder)


def _standard_form(model: Encoder) -> tuple[Encoder, dict[str, Any], ModelConfig]:
    """Returns the model to write, and the config.json and config of the standard one it equals."""
    require(
        all(shape.stride == 1 for shape in model.config.shapes),
        "no standard architecture has folds, so this model has no plain form; export it with "
        "--format onnx, or an embedder with --format sentence-transformers",
    )
    narrow, model = model, widened(model)
    for kind in _CLASSES:
        if kind == "roberta" and model.encoder_config.token_types != 1:
            continue  # it would take token 1 for padding
        theirs = _their_config(model, kind)
        if (flat := _read_back(theirs, model.encoder_config.head)) and _are_alike(
            flat, model.config
        ):
            if model is not narrow:
                log.warning(
                    "Narrow blocks are filled with zeros, which costs speed. ONNX keeps it."
                )
            return model, theirs, flat
    raise LoopfoldError(
        "this encoder's blocks and head are not those of BERT, RoBERTa, DistilBERT, ALBERT, MPNet "
        "or ModernBERT, so it has no plain form; export it with --format onnx"
    )


def _write(model: Encoder, theirs: dict[str, Any], flat: ModelConfig, folder: Path) -> str:
    length = model.encoder_config.max_length or model.config.context
    files = {CONFIG: theirs}
    if model.tokenizer_json is not None:
        backend = read_backend(model.tokenizer_json, TOKENIZER)
        found = {
            role: [n for n in names if backend.token_to_id(n) is not None]
            for role, names in _TOKENS.items()
        }
        typed = ["token_type_ids"] if model.encoder_config.token_types > 1 else []
        files[TOKENIZER_CONFIG] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", *typed, "attention_mask"],
            "model_max_length": length,
            "truncation_side": cut_side(backend),
            **{role: names[0] for role, names in found.items() if names},
        }
        write_text(folder / TOKENIZER, model.tokenizer_json)
    write_weights(_their_weights(model, flat, theirs), folder / WEIGHTS)
    write_foreign(folder, files)
    if model.encoder_config.head is None:
        write_sentence_files(model, length, folder)
    return theirs["architectures"][0]


def _their_config(model: Encoder, kind: str) -> dict[str, Any]:
    """Returns the config.json that the model would have if it were of the family `kind`."""
    config, encoder, family = model.config, model.encoder_config, ENCODERS[kind]
    stage, head, stages = config.stages[0], encoder.head, _layers(config)
    attention: Any = stage.attention
    mlp: Any = stage.feed_forward
    usual = {
        **{"hidden_size": config.width, "num_hidden_layers": len(stages)},
        **{"num_attention_heads": getattr(attention, "heads", 1), "intermediate_size": mlp.hidden},
        **{"layer_norm_eps": stage.norm.eps, "type_vocab_size": max(1, encoder.token_types)},
        "hidden_dropout_prob": stage.dropout,
        "classifier_dropout": head.dropout if head else 0.0,
        "attention_probs_dropout_prob": getattr(attention, "dropout", 0.0),
        "hidden_act": their_activation(getattr(mlp, "activation", "")),
        **{"embedding_size": config.embed_width, "num_hidden_groups": len(stages)},
        **(_modernbert_keys(config, stages) if kind == "modernbert" else {}),
    }
    if kind == "mpnet":
        del usual["type_vocab_size"]
    named = {family.synonyms.get(name, name): value for name, value in usual.items()}
    theirs = {key: value for key, value in named.items() if key in family.keys.honoured.split()}
    theirs |= {"model_type": kind, "vocab_size": config.vocab_size, "dtype": "float32"}
    theirs |= {"pad_token_id": family.defaults.get("pad_token_id", 0), MARK: config.layout}
    theirs["max_position_embeddings"] = config.context + position_offset(theirs)
    if kind == "modernbert":
        theirs |= {"norm_bias": True, "classifier_bias": True}
        theirs |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
    return theirs | _head_keys(head, _CLASSES[kind])


def _modernbert_keys(config: ModelConfig, stages: list[StageConfig]) -> dict[str, Any]:
    assert config.encoder
    parts: list[Any] = [stage.attention for stage in stages]
    kinds, head = [SLIDING if isinstance(p, Window) else FULL for p in parts], config.encoder.head
    rotary = {kind: {"rope_type": "default", "rope_theta": 1e4} for kind in (FULL, SLIDING)}
    for kind, part in zip(kinds, parts, strict=True):
        rotary[kind]["rope_theta"] = getattr(part, "rotary_base", 1e4)
    return {
        "layer_types": kinds,
        "rope_parameters": rotary,
        "local_attention": next((2 * (p.span - 1) for p in parts if isinstance(p, Window)), 128),
        "norm_eps": stages[0].norm.eps,
        "mlp_bias": getattr(stages[0].feed_forward, "bias", False),
        "classifier_pooling": "mean" if head and config.encoder.summary == "mean" else "cls",
        "classifier_activation": their_activation((head and head.activation) or "gelu"),
    }


def _head_keys(head: Head | None, prefix: str) -> dict[str, Any]:
    task = "classify" if head and head.task == "regress" else head and head.task
    ending = next((ending for ending, own in TASKS.items() if own == task), "")
    theirs: dict[str, Any] = {"architectures": [prefix + ending]}
    if head and (labels := head.labels or (("LABEL_0",) if head.task == "regress" else ())):
        theirs["id2label"] = {str(number): label for number, label in enumerate(labels)}
        theirs["label2id"] = {label: number for number, label in enumerate(labels)}
    if head and head.multi_label:
        theirs["problem_type"] = MULTI_LABEL
    if head and head.task == "regress":
        name = (head.score_activation or "identity").title()
        theirs["sentence_transformers"] = {"activation_fn": f"torch.nn.{name}"}
    return theirs


def _read_back(theirs: dict[str, Any], head: Head | None) -> ModelConfig | None:
    """Returns the config that `load` would make of a config.json, or None if it would refuse."""
    if head and head.task == "replaced":
        return None
    family = ENCODERS[theirs["model_type"]]
    filled = family.with_defaults(theirs)
    try:
        return family.config(filled, head and family.head(head.task, filled, head.labels))
    except LoopfoldError:
        return None


def _layers(config: ModelConfig) -> list[StageConfig]:
    """Returns each visit's stage, without what makes no difference once it is unrolled and run."""
    layers = []
    for stage in (config.stages[step.stage] for step in visits(config)):
        if isinstance(stage.attention, Heads):
            stage = replace(stage, attention=replace(stage.attention, dropout=0))
        loop = replace(stage.loop, order="abcabc", window=None, min_loops=None)
        layers.append(replace(stage, dropout=0, shares=None, pool="mean", loop=loop))
    return layers


def _are_alike(flat: ModelConfig, config: ModelConfig) -> bool:
    """Whether `flat` computes the same. It may have more token types, which are then zeros."""

    def outside_blocks(config: ModelConfig) -> tuple[object, ...]:
        encoder = config.encoder or EncoderConfig()
        head = encoder.head and (encoder.head.activation, encoder.head.norm, encoder.summary)
        of_input = config.embed_scale, config.learned_positions, config.digit_positions
        return *of_input, encoder.embed_width, encoder.embed_norm, config.final_norm, head

    assert flat.encoder and config.encoder
    return (
        _layers(flat) == _layers(config)
        and outside_blocks(flat) == outside_blocks(config)
        and flat.encoder.token_types >= config.encoder.token_types
    )


def _their_weights(model: Encoder, flat: ModelConfig, theirs: dict[str, Any]) -> Weights:
    family, head, width = (
        ENCODERS[theirs["model_type"]],
        model.encoder_config.head,
        flat.embed_width,
    )
    stages: Any = model.trunk.stages
    elsewhere = "trunk.stages.", LAYERS
    ours = {name: w for name, w in model.state_dict().items() if not name.startswith(elsewhere)}
    for old, new in zip(visits(model.config), visits(flat), strict=True):
        block = stages[model.config.owner(old.stage)].blocks[old.block]
        ours |= block.state_dict(prefix=f"trunk.stages.{new.stage}.blocks.{new.block}.")
    if flat.encoder and flat.encoder.token_types:
        ours.setdefault("input.types.weight", torch.zeros(1, width))
    if offset := position_offset(theirs):
        name = "input.positions.weight"
        ours[name] = torch.cat([torch.zeros(offset, width), ours[name]])
    if head and head.task == "regress":
        ours["head.output.weight"] = head.deviation * ours["head.output.weight"]
        ours["head.bias"] = head.mean + head.deviation * ours["head.bias"]
    weights = family.join({family.their_name(name, flat): w for name, w in ours.items()}, flat)
    if head is None:
        pooler = family.heads["choose"]["hidden"]  # transformers would make it random
        if pooler.startswith("pooler"):
            weights[f"{pooler}.weight"] = torch.zeros(flat.width, flat.width)
            weights[f"{pooler}.bias"] = torch.zeros(flat.width)
        return weights
    in_head = {family.their_name(name, flat) for name in ours if name.startswith("head.")}
    return {
        key if key in in_head and not key.startswith("pooler") else family.prefix + key: w
        for key, w in weights.items()
    }
