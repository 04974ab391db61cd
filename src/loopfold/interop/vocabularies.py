"""A checkpoint's tokenizer as a tokenizer.json, also from the older files of its vocabulary."""

from pathlib import Path
from typing import Any

from loopfold.config.encoder import CLS_TYPE
from loopfold.errors import LoopfoldError, first_line
from loopfold.files import read_json
from loopfold.models.folder import TOKENIZER

_OLDER_FILES = ["added_tokens.json", "vocab.txt", "vocab.json", "merges.txt"]
TOKENIZER_FILES = [TOKENIZER, "tokenizer_config.json", *_OLDER_FILES]
_BERT = {"unk_token": "[UNK]", "sep_token": "[SEP]", "cls_token": "[CLS]"}
_FUNNEL = {"unk_token": "<unk>", "sep_token": "<sep>", "cls_token": "<cls>"}


def read_tokenizer(folder: Path, family: str | None = None) -> str | None:
    """The older files are read only for a `family` of encoders, whose rules for them we know."""
    if (folder / TOKENIZER).is_file():
        return (folder / TOKENIZER).read_text("utf-8-sig", errors="replace")
    is_wordpiece = (folder / "vocab.txt").is_file()
    if family is None or not (is_wordpiece or (folder / "merges.txt").is_file()):
        return None
    settings = optional_json(folder / "tokenizer_config.json")
    added = optional_json(folder / "added_tokens.json")
    try:
        backend = _wordpiece(folder, settings, family) if is_wordpiece else _bpe(folder, settings)
        in_order = sorted(added, key=added.get)
        backend.add_tokens([token for token in in_order if backend.token_to_id(token) is None])
    except Exception as error:  # the library raises nothing narrower
        raise LoopfoldError(
            f"cannot read the vocabulary in {folder} ({first_line(error)}); put a {TOKENIZER} there"
        ) from None
    return backend.to_str()


def optional_json(path: Path) -> Any:
    return read_json(path) if path.is_file() else {}


def _wordpiece(folder: Path, settings: dict[str, Any], family: str) -> Any:
    from tokenizers.implementations import BertWordPieceTokenizer  # only needed for text

    from loopfold.data.text.tokenizer import encoder_template

    names: dict[str, Any] = {}
    for role, usual in (_FUNNEL if family == "funnel" else _BERT).items():
        name = settings.get(role) or usual
        names[role] = name["content"] if isinstance(name, dict) else name
    backend = BertWordPieceTokenizer(
        str(folder / "vocab.txt"),
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        **names,
    )
    ids, first_type = backend.get_vocab(), CLS_TYPE if family == "funnel" else 0
    first, separator = ((name, ids[name]) for name in (names["cls_token"], names["sep_token"]))
    backend.post_processor = encoder_template(first, separator, first_type)
    return backend


def _bpe(folder: Path, settings: dict[str, Any]) -> Any:
    from tokenizers.implementations import ByteLevelBPETokenizer
    from tokenizers.processors import RobertaProcessing

    spaced = settings.get("add_prefix_space", False)
    backend = ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"), spaced)
    backend.add_special_tokens(["<s>", "</s>"])
    separator, first = ((name, backend.get_vocab()[name]) for name in ("</s>", "<s>"))
    backend.post_processor = RobertaProcessing(separator, first, add_prefix_space=spaced)
    return backend
