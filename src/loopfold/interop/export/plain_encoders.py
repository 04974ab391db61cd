"""An encoder that has no folds, as the model of transformers that it unrolls to."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from loopfold.config.attention import Heads, Window
from loopfold.config.encoder import EncoderConfig, Head
from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Visit, schedule
from loopfold.config.stage import StageConfig
from loopfold.data.text.tokenizer import cut_side, read_backend
from loopfold.errors import LoopfoldError, require
from loopfold.files import write_text
from loopfold.interop.export.plain import ACTIVATION_NAMES, MARK
from loopfold.interop.families.bert import MULTI_LABEL, Weights, head_of, position_offset
from loopfold.interop.families.encoders import FAMILIES, TASKS, their_name, with_defaults
from loopfold.interop.families.modernbert import FULL, SLIDING
from loopfold.interop.sentence_models import LAYERS, write_sentence_files
from loopfold.models.encoder import Encoder
from loopfold.models.folder import write_weights
from loopfold.models.stored import CONFIG, TOKENIZER, WEIGHTS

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


def unrolled(model: Encoder) -> tuple[dict[str, Any], Weights]:
    """Its config.json and its weights. It refuses a model that no standard one equals."""
    config, head = model.config, model.settings.head
    require(
        all(shape.stride == 1 for shape in config.shapes),
        "no standard architecture has folds, so this model has no plain form; export it with "
        "--format onnx, or an embedder with --format sentence-transformers",
    )
    visits = [step for step in schedule(config) if isinstance(step, Visit)]
    stages = [_for_inference(config.stages[step.stage]) for step in visits]
    for kind in _CLASSES:
        if kind == "roberta" and model.settings.token_types != 1:
            continue  # it would take token 1 for padding
        settings = _settings(model, stages, kind)
        if (flat := _read_back(settings, head)) and _are_alike(flat, config, stages):
            return settings, _weights(model, visits, flat, settings)
    raise LoopfoldError(
        "this encoder's blocks and head are not those of BERT, RoBERTa, DistilBERT, ALBERT, MPNet "
        "or ModernBERT, so it has no plain form; export it with --format onnx"
    )


def write_folder(model: Encoder, settings: dict[str, Any], weights: Weights, folder: Path) -> None:
    length = model.settings.max_length or model.config.context
    files = {CONFIG: settings}
    if model.tokenizer_json is not None:
        backend = read_backend(model.tokenizer_json, TOKENIZER)
        found = {
            role: [n for n in names if backend.token_to_id(n) is not None]
            for role, names in _TOKENS.items()
        }
        typed = ["token_type_ids"] if model.settings.token_types > 1 else []
        files["tokenizer_config.json"] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", *typed, "attention_mask"],
            "model_max_length": length,
            "truncation_side": cut_side(backend),
            **{role: names[0] for role, names in found.items() if names},
        }
        write_text(folder / TOKENIZER, model.tokenizer_json)
    write_weights(weights, folder / WEIGHTS)
    for name, content in files.items():
        write_text(folder / name, json.dumps(content, indent=2) + "\n")
    if model.settings.head is None:
        write_sentence_files(model, length, folder)


def _settings(model: Encoder, stages: list[StageConfig], kind: str) -> dict[str, Any]:
    """What a model of this family would have, if it is one."""
    config, encoder, family = model.config, model.settings, FAMILIES[kind]
    stage, head = config.stages[0], encoder.head
    attention: Any = stage.attention
    mlp: Any = stage.feed_forward
    activation = getattr(mlp, "activation", "")
    usual = {
        **{"hidden_size": config.width, "num_hidden_layers": len(stages)},
        **{"num_attention_heads": getattr(attention, "heads", 1), "intermediate_size": mlp.hidden},
        **{"layer_norm_eps": stage.norm.eps, "type_vocab_size": max(1, encoder.token_types)},
        **{
            "hidden_dropout_prob": stage.dropout,
            "classifier_dropout": head.dropout if head else 0.0,
        },
        "attention_probs_dropout_prob": getattr(attention, "dropout", 0.0),
        "hidden_act": ACTIVATION_NAMES.get(activation, activation),
        **{"embedding_size": config.embed_width, "num_hidden_groups": len(stages)},
        **(_of_modernbert(config, stages) if kind == "modernbert" else {}),
    }
    if kind == "mpnet":
        del usual["type_vocab_size"]
    named = {family.synonyms.get(name, name): value for name, value in usual.items()}
    settings = {key: value for key, value in named.items() if key in family.keys.honoured.split()}
    settings |= {"model_type": kind, "vocab_size": config.vocab_size, "dtype": "float32"}
    settings |= {"pad_token_id": family.defaults.get("pad_token_id", 0), MARK: config.layout}
    settings["max_position_embeddings"] = config.context + position_offset(settings)
    if kind == "modernbert":
        settings |= {"norm_bias": True, "classifier_bias": True}
        settings |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
    return settings | _of_head(head, _CLASSES[kind])


def _of_modernbert(config: ModelConfig, stages: list[StageConfig]) -> dict[str, Any]:
    assert config.encoder
    parts: list[Any] = [stage.attention for stage in stages]
    kinds, head = [SLIDING if isinstance(p, Window) else FULL for p in parts], config.encoder.head
    bases = dict.fromkeys([FULL, SLIDING], 1e4) | {
        k: getattr(p, "rotary_base", 1e4) for k, p in zip(kinds, parts, strict=True)
    }
    activation = (head and head.activation) or "gelu"
    return {
        "layer_types": kinds,
        "rope_parameters": {
            k: {"rope_type": "default", "rope_theta": base} for k, base in bases.items()
        },
        "local_attention": next((2 * (p.span - 1) for p in parts if isinstance(p, Window)), 128),
        "norm_eps": stages[0].norm.eps,
        "mlp_bias": getattr(stages[0].feed_forward, "bias", False),
        "classifier_pooling": "mean" if head and config.encoder.summary == "mean" else "cls",
        "classifier_activation": ACTIVATION_NAMES.get(activation, activation),
    }


def _of_head(head: Head | None, prefix: str) -> dict[str, Any]:
    task = "classify" if head and head.task == "regress" else head and head.task
    ending = next((ending for ending, own in TASKS.items() if own == task), "")
    settings: dict[str, Any] = {"architectures": [prefix + ending]}
    if head and (labels := head.labels or (("LABEL_0",) if head.task == "regress" else ())):
        settings["id2label"] = {str(number): label for number, label in enumerate(labels)}
        settings["label2id"] = {label: number for number, label in enumerate(labels)}
    if head and head.multi_label:
        settings["problem_type"] = MULTI_LABEL
    if head and head.task == "regress":
        name = (head.score_activation or "identity").title()
        settings["sentence_transformers"] = {"activation_fn": f"torch.nn.{name}"}
    return settings


def _read_back(settings: dict[str, Any], head: Head | None) -> ModelConfig | None:
    """The model that `load` would make of these settings."""
    family, theirs = FAMILIES[settings["model_type"]], with_defaults(settings)
    if head and head.task == "replaced":
        return None
    try:
        return family.config(theirs, head and head_of(family, head.task, theirs, head.labels))
    except LoopfoldError:
        return None


def _for_inference(stage: StageConfig) -> StageConfig:
    attention = stage.attention
    attention = replace(attention, dropout=0) if isinstance(attention, Heads) else attention
    loop = replace(stage.loop, order="abcabc", window=None, min_loops=None)
    return replace(stage, attention=attention, dropout=0, shares=None, pool="mean", loop=loop)


def _are_alike(flat: ModelConfig, config: ModelConfig, stages: list[StageConfig]) -> bool:
    """A BERT also serves for a model without token types, with zeros in their place."""

    def ends(config: ModelConfig) -> tuple[object, ...]:
        encoder = config.encoder or EncoderConfig()
        head = encoder.head and (encoder.head.activation, encoder.head.norm, encoder.summary)
        of_input = config.embed_scale, config.learned_positions, config.digit_positions
        return *of_input, encoder.embed_width, encoder.embed_norm, config.final_norm, head

    assert flat.encoder and config.encoder
    own = [
        _for_inference(flat.stages[step.stage])
        for step in schedule(flat)
        if isinstance(step, Visit)
    ]
    types = flat.encoder.token_types, config.encoder.token_types
    return own == stages and ends(flat) == ends(config) and types[0] >= types[1]


def _weights(
    model: Encoder, visits: list[Visit], flat: ModelConfig, settings: dict[str, Any]
) -> Weights:
    family, head, width = FAMILIES[settings["model_type"]], model.settings.head, flat.embed_width
    stages: Any = model.trunk.stages
    ours = {
        k: w for k, w in model.state_dict().items() if not k.startswith(("trunk.stages.", LAYERS))
    }
    places = (step for step in schedule(flat) if isinstance(step, Visit))
    for old, new in zip(visits, places, strict=True):
        block = stages[model.config.owner(old.stage)].blocks[old.block]
        ours |= block.state_dict(prefix=f"trunk.stages.{new.stage}.blocks.{new.block}.")
    if flat.encoder and flat.encoder.token_types:
        ours.setdefault("input.types.weight", torch.zeros(1, width))
    if offset := position_offset(settings):
        name = "input.positions.weight"
        ours[name] = torch.cat([torch.zeros(offset, width), ours[name]])
    if head and head.task == "regress":
        ours["head.output.weight"] = head.deviation * ours["head.output.weight"]
        ours["head.bias"] = head.mean + head.deviation * ours["head.bias"]
    theirs = family.join({their_name(name, family, flat): w for name, w in ours.items()}, flat)
    if head is None:
        pooler = family.heads["choose"]["hidden"]  # which transformers would otherwise draw
        if pooler.startswith("pooler"):
            theirs[f"{pooler}.weight"] = torch.zeros(flat.width, flat.width)
            theirs[f"{pooler}.bias"] = torch.zeros(flat.width)
        return theirs
    of_head = {their_name(name, family, flat) for name in ours if name.startswith("head.")}
    return {
        key if key in of_head and not key.startswith("pooler") else family.prefix + key: w
        for key, w in theirs.items()
    }
