"""What llama.cpp reads of a SentencePiece tokenizer: its tokenizer.model, and a few settings.

From a tokenizer.json alone, its converter gives all pieces one score, and text then splits wrongly.
"""

import json
import re
import struct
from typing import Any

from loopfold.models.base import Model

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # types of pieces
_BPE = 2
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


def sentencepiece_of(model: Model) -> bytes | None:
    """The tokenizer.model that came with it, or else one made from its tokenizer.json."""
    if model.sentencepiece is not None or model.tokenizer_json is None:
        return model.sentencepiece
    tokenizer = json.loads(model.tokenizer_json)
    return _rebuilt(tokenizer) if _has_pieces(tokenizer) else None


def _has_pieces(tokenizer: dict[str, Any]) -> bool:
    """Whether a tokenizer.json is of the kind that Llama 2 and Mistral have."""
    model = tokenizer["model"]
    return model.get("type") == "BPE" and bool(model.get("byte_fallback"))


def piece_settings(tokenizer: dict[str, Any]) -> dict[str, Any]:
    """For tokenizer_config.json: what a tokenizer.model does not tell the converter."""
    if not _has_pieces(tokenizer):
        return {}
    added = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in tokenizer.get("added_tokens", ())
    }
    spacing = {} if _prepends_space(tokenizer) else {"add_prefix_space": False}
    return {"added_tokens_decoder": added, **spacing}


def _rebuilt(tokenizer: dict[str, Any]) -> bytes:
    """A tokenizer.model in which each piece scores by the rank of the first merge that makes it."""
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
        content.append(
            _message({1: _message({1: piece.encode(), 2: score, 3: types.get(piece, kind)})})
        )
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
    """In the wire format of protocol buffers."""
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
