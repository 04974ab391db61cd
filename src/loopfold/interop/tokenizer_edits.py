"""The changes that transformers makes to a tokenizer, and those that an export needs."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, processors
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer

from loopfold.config.encoder import CLS_TYPE
from loopfold.data.text.tokenizer import cut_side, encoder_template, read_backend
from loopfold.errors import require
from loopfold.interop.foreign_config import Settings, warn_of_ignored
from loopfold.models.stored import TOKENIZER

_BERT = {"unk_token": "[UNK]", "sep_token": "[SEP]", "cls_token": "[CLS]"}
_FUNNEL = {"unk_token": "<unk>", "sep_token": "<sep>", "cls_token": "<cls>"}
_WITH_TYPES = ("bert", "electra")  # the classes that give the model token types


def read_file(path: Path) -> Tokenizer:
    return Tokenizer.from_str(path.read_text("utf-8-sig", errors="replace"))


def token_of(settings: Settings, role: str) -> str | None:
    token = settings.get(role)
    return token["content"] if isinstance(token, dict) else token


def rebuilt(
    folder: Path, family: str, settings: Settings, added: dict[str, int]
) -> tuple[Tokenizer, Settings]:
    """Without transformers: its classes let their settings overrule tokenizer.json."""
    kind = (settings.get("tokenizer_class") or family).lower().partition("tokenizer")[0]
    if (folder / TOKENIZER).is_file():
        backend: Any = read_file(folder / TOKENIZER)
    elif (folder / "vocab.txt").is_file():
        backend = _wordpiece(folder, settings, kind)
    else:
        require(kind == "roberta", "its merges.txt needs transformers to be installed")
        backend = _bpe(folder)
    if kind in (*_WITH_TYPES, "distilbert", "funnel"):
        backend.normalizer = normalizers.BertNormalizer(
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
    elif kind == "roberta":
        backend.pre_tokenizer.add_prefix_space = settings.get("add_prefix_space", False)
    elif kind in ("albert", "xlm-roberta", "xlmroberta", "llama", "qwen2", "gpt2"):
        _warn_of_unapplied(json.loads(backend.to_str()), settings)
    tokens = {number: AddedToken(name) for name, number in added.items()}
    for number, token in settings.get("added_tokens_decoder", {}).items():
        tokens[int(number)] = AddedToken(**token)
    in_order = (tokens[number] for number in sorted(tokens))
    backend.add_tokens([token for token in in_order if backend.token_to_id(token.content) is None])
    inputs = ["token_type_ids"] if kind in _WITH_TYPES else []
    return backend, {"model_input_names": inputs, **settings}


def _warn_of_unapplied(plain: Settings, settings: Settings) -> None:
    """Names the settings that tokenizer.json contradicts."""
    steps = json.dumps([plain["normalizer"], plain["pre_tokenizer"]])
    spaces = '"Prepend"', '"add_prefix_space": true', '"always"', '"first"'
    found = {
        "do_lower_case": "Lowercase" in steps,
        "keep_accents": "StripAccents" not in steps,
        "add_prefix_space": any(mark in steps for mark in spaces),
    }
    differing = (key for key, value in found.items() if settings.get(key, value) != value)
    warn_of_ignored("tokenizer_config.json", *differing)


def _wordpiece(folder: Path, settings: Settings, kind: str) -> Tokenizer:
    usual = _FUNNEL if kind == "funnel" else _BERT
    names: dict[str, Any] = {role: token_of(settings, role) or usual[role] for role in usual}
    backend = BertWordPieceTokenizer(str(folder / "vocab.txt"), **names)
    ids, first_type = backend.get_vocab(), CLS_TYPE if kind == "funnel" else 0
    first, separator = ((name, ids[name]) for name in (names["cls_token"], names["sep_token"]))
    backend.post_processor = encoder_template(first, separator, first_type)
    return Tokenizer.from_str(backend.to_str())


def _bpe(folder: Path) -> Tokenizer:
    backend = ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
    backend.add_special_tokens(["<s>", "</s>"])
    separator, first = ((name, backend.get_vocab()[name]) for name in ("</s>", "<s>"))
    backend.post_processor = processors.RobertaProcessing(separator, first, add_prefix_space=False)
    return Tokenizer.from_str(backend.to_str())


def apply_settings(backend: Tokenizer, settings: Settings, lower_case: bool) -> None:
    """Of the truncation that it stores, only the side is read again."""
    side = settings.get("truncation_side") or cut_side(backend)
    backend.no_padding()
    backend.no_truncation()
    if side == "left":
        backend.enable_truncation(1 << 30, direction=side)
    if lower_case:
        _normalise_first(backend, normalizers.Lowercase())


def _normalise_first(backend: Any, step: normalizers.Normalizer) -> None:
    backend.normalizer = normalizers.Sequence([step, *filter(None, [backend.normalizer])])


def without_types(step: Any) -> Any:
    """A post-processor, as plain data, that gives every token the type 0."""
    if step and step["type"] == "BertProcessing":
        template = encoder_template(tuple(step["cls"]), tuple(step["sep"]), first_type=0)
        step = json.loads(template.__getstate__())
    if step and step["type"] == "Sequence":
        step["processors"] = list(map(without_types, step["processors"]))
    if step and step["type"] == "TemplateProcessing":
        for item in step["single"] + step["pair"]:
            next(iter(item.values()))["type_id"] = 0
    return step


def for_serving(text: str, source: object, max_length: int, prefix: str | None) -> str:
    """A tokenizer.json that by itself cuts, pads and reads a text as `predict` does."""
    backend = read_backend(text, source)
    backend.enable_truncation(max_length, direction=cut_side(backend))
    pads = (name for name in ("[PAD]", "<pad>") if backend.token_to_id(name) is not None)
    pad: Any = next(pads, backend.id_to_token(0))
    backend.enable_padding(pad_id=backend.token_to_id(pad), pad_token=pad)
    if prefix:
        _normalise_first(backend, normalizers.Prepend(prefix))
    plain, own = json.loads(backend.to_str()), backend.get_vocab(with_added_tokens=False)
    # A special token that is not an added one is not looked for in the text.
    added = plain["added_tokens"]
    plain["added_tokens"] = [one for one in added if not (one["special"] and one["content"] in own)]
    return json.dumps(plain, ensure_ascii=False)
