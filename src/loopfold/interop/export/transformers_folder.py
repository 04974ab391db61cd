"""Writes a language model as a folder for transformers, and reads it back, without transformers.

The folder also has what llama.cpp's converter needs of a SentencePiece tokenizer.
"""

import json
import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from loopfold.chat_template import PLAIN, TOKENIZER_CONFIG, ChatTemplate
from loopfold.config.model import ModelConfig
from loopfold.config.records import to_plain
from loopfold.files import FORMAT_VERSION, read_json, versioned, write_text
from loopfold.interop.foreign_config import (
    ForeignConfig,
    our_generation,
    read_generation,
    their_generation,
    write_foreign,
)
from loopfold.interop.weights import Weights
from loopfold.models import stored
from loopfold.models.folder import write_weights
from loopfold.models.language import LanguageModel
from loopfold.models.stored import CONFIG, GENERATION_CONFIG, SENTENCEPIECE, TOKENIZER, WEIGHTS

MODEL_TYPE, _MODULE, _PREFIX = "loopfold", "modeling_loopfold", "model."
_CODE = '''"""Lets transformers find this model's classes. It needs loopfold to be installed."""

import loopfold


class LoopfoldConfig(loopfold.TransformersConfig):
    pass


class LoopfoldForCausalLM(loopfold.TransformersModel):
    config_class = LoopfoldConfig
'''
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(
    1, 7
)  # SentencePiece's types of pieces
_BPE = 2  # and its type of model
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


def read_config(given: ForeignConfig, folder: Path) -> tuple[ModelConfig, str | None]:
    """Returns an export's config, with any edits to its generation config, and its tokenizer."""
    config = own_config(given, folder)
    edited = our_generation(read_generation(folder, {}))
    if their_generation(edited) != their_generation(config.generation):
        config = replace(config, generation=edited)
    return config, stored.stored_tokenizer(folder)


def own_config(given: ForeignConfig, folder: Path) -> ModelConfig:
    """Returns our config, which an export's config.json holds under the key "loopfold"."""
    return stored.read_config(versioned(given.get("loopfold"), folder / CONFIG), folder / CONFIG)


def read_weights(
    tensors: Weights, given: ForeignConfig, config: ModelConfig, name: Path
) -> Weights:
    return {key.removeprefix(_PREFIX): tensor for key, tensor in tensors.items()}


def is_export(folder: Path) -> bool:
    """Whether `write_folder` wrote it last. If transformers did, it may hold new weights."""
    whole = all((folder / name).is_file() for name in (CONFIG, f"{_MODULE}.py"))
    return whole and "transformers_version" not in read_json(folder / CONFIG)


def write_folder(model: LanguageModel, folder: Path, precision: str) -> None:
    """Writes a model of any layout, with the code that lets transformers run it in loopfold."""
    config = model.config
    theirs = {
        "model_type": MODEL_TYPE,
        "architectures": ["LoopfoldForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{_MODULE}.LoopfoldConfig",
            "AutoModelForCausalLM": f"{_MODULE}.LoopfoldForCausalLM",
        },
        "dtype": precision,
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "max_position_embeddings": config.context,
        "loopfold": {"format_version": FORMAT_VERSION, **to_plain(config)},
    }
    write_text(folder / f"{_MODULE}.py", _CODE)
    write_checkpoint(model, theirs, model.state_dict(prefix=_PREFIX), folder)


def write_checkpoint(
    model: LanguageModel, theirs: ForeignConfig, weights: Weights, folder: Path
) -> None:
    """Writes `theirs` and `weights`, with the model's special tokens, tokenizer and template.

    The weights are rounded to the "dtype" of `theirs`.
    """
    config = model.config
    ends = [token for token in (config.end_token, *config.stop_tokens) if token is not None]
    tokens = {
        "bos_token_id": config.start_token,
        "eos_token_id": ends or None,
        "pad_token_id": config.end_token,
    }
    files = {
        CONFIG: {**theirs, **tokens},
        GENERATION_CONFIG: tokens | their_generation(config.generation),
    }
    pieces = model.sentencepiece
    if model.tokenizer_json is not None:
        tokenizer = json.loads(model.tokenizer_json)
        if config.start_token is None:  # a borrowed tokenizer may add tokens the model never saw
            tokenizer["post_processor"] = None
        files[TOKENIZER] = tokenizer
        files[TOKENIZER_CONFIG] = _tokenizer_config(tokenizer, config, model.chat_template)
        if pieces is None and _has_pieces(tokenizer):
            pieces = _sentencepiece(tokenizer)
    if pieces is not None:
        (folder / SENTENCEPIECE).write_bytes(pieces)
    dtype = getattr(torch, theirs["dtype"])
    weights = {name: w.to(dtype) if w.is_floating_point() else w for name, w in weights.items()}
    write_weights(weights, folder / WEIGHTS)
    write_foreign(folder, files)


def _tokenizer_config(
    tokenizer: dict[str, Any], config: ModelConfig, template: ChatTemplate | None
) -> dict[str, Any]:
    added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens", ())}
    bos = config.start_token if config.prefix_token is None else config.prefix_token
    roles = {"bos": bos, "eos": config.end_token, "pad": config.end_token}
    if template and template.source == PLAIN and config.start_token in added:
        template = template._replace(
            source="{{ bos_token }}" + PLAIN, bos_token=added[config.start_token]
        )
    sources = template.source + template.tool_source if template else ""
    # A template must not be given a token that it lacked in training.
    roles = {role: id_ for role, id_ in roles.items() if f"{role}_token" not in sources}
    theirs: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": config.context,
        "padding_side": "left",
    }
    if config.start_token is None:
        theirs["add_bos_token"] = False  # for llama.cpp
    if _has_pieces(tokenizer):  # a tokenizer.model tells llama.cpp neither of these
        theirs["added_tokens_decoder"] = {
            str(token["id"]): {key: value for key, value in token.items() if key != "id"}
            for token in tokenizer.get("added_tokens", ())
        }
        if not _prepends_space(tokenizer):
            theirs["add_prefix_space"] = False
    theirs |= {f"{role}_token": added[id_] for role, id_ in roles.items() if id_ in added}
    return theirs | (template.as_tokenizer_config() if template else {})


def _has_pieces(tokenizer: dict[str, Any]) -> bool:
    """Whether a tokenizer.json is of the kind that Llama 2 and Mistral have."""
    model = tokenizer["model"]
    return model.get("type") == "BPE" and bool(model.get("byte_fallback"))


def _sentencepiece(tokenizer: dict[str, Any]) -> bytes:
    """Returns a tokenizer.model that scores each piece by the first merge that makes it.

    Without one, llama.cpp's converter gives all pieces one score, and text then splits wrongly.
    """
    model, ranks = tokenizer["model"], dict[str, int]()
    for rank, merge in enumerate(model["merges"]):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    pieces = {number: piece for piece, number in model["vocab"].items()}
    added = tokenizer.get("added_tokens", ())
    types = {token["content"]: _CONTROL if token["special"] else _USER_DEFINED for token in added}
    types[model.get("unk_token") or "<unk>"] = _UNKNOWN
    content = []
    for number in range(max(pieces) + 1):
        piece = pieces.get(number, f"<unused {number}>")
        kind = _BYTE if _BYTE_PIECE.fullmatch(piece) else _NORMAL if number in pieces else _UNUSED
        score = -float(ranks.get(piece, len(model["merges"])))
        entry = _message({1: piece.encode(), 2: score, 3: types.get(piece, kind)})
        content.append(_message({1: entry}))
    trainer = _message({3: _BPE, 35: True})  # its model_type and byte_fallback
    # Its name, add_dummy_prefix and remove_extra_whitespaces.
    normaliser = _message({1: b"identity", 3: _prepends_space(tokenizer), 4: False})
    return b"".join([*content, _message({2: trainer, 3: normaliser})])


def _prepends_space(tokenizer: dict[str, Any]) -> bool:
    normaliser, splitter = tokenizer.get("normalizer") or {}, tokenizer.get("pre_tokenizer") or {}
    steps = normaliser.get("normalizers", [normaliser]) + splitter.get("pretokenizers", [splitter])
    return any(
        step.get("type") == "Prepend" or step.get("prepend_scheme", "never") != "never"
        for step in steps
    )


def _message(fields: dict[int, bytes | float | int]) -> bytes:
    """Encodes numbered fields in the wire format of protocol buffers."""
    parts = []
    for number, value in fields.items():
        if isinstance(value, bytes):
            parts += [_varint(number << 3 | 2), _varint(len(value)), value]
        elif isinstance(value, float):
            parts += [_varint(number << 3 | 5), struct.pack("<f", value)]
        else:
            parts += [_varint(number << 3), _varint(value)]
    return b"".join(parts)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
