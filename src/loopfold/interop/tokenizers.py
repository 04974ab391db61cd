"""Turns a checkpoint's tokenizer files into one tokenizer.json, as transformers would read them.

Importing transformers beside torch takes seconds, and 100 MB for good. So unless it is imported
already, this file asks it by running as a script in another process. It must not import torch.
"""

import json
import logging
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, normalizers, processors
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer

from loopfold.chat_template import SPECIAL_TOKENS, TOKENIZER_CONFIG, token_text
from loopfold.config.encoder import CLS_TYPE
from loopfold.data.text.tokenizer import as_plain_text, cut_side, encoder_template, read_backend
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.interop.foreign_config import ForeignConfig, Keys, read_foreign, warn_of_ignored
from loopfold.models.stored import TOKENIZER, stored_tokenizer

log = logging.getLogger(__name__)

ADDED_TOKENS = "added_tokens.json"
FILES = [TOKENIZER, ADDED_TOKENS, "vocab.txt", "vocab.json", "merges.txt"]

_KEYS = Keys(
    honoured="tokenizer_class model_max_length max_len model_input_names truncation_side "
    "do_lower_case strip_accents keep_accents tokenize_chinese_chars add_prefix_space "
    "added_tokens_decoder unk_token sep_token cls_token bos_token eos_token",
    # Padding is masked, special tokens in a text stay text, tokenizer.json says which of them go
    # around a text, and the rest is for decoding or chat.
    harmless="pad_token mask_token padding_side pad_to_multiple_of pad_token_type_id max_length "
    "stride truncation_strategy padding truncation split_special_tokens additional_special_tokens "
    "extra_special_tokens model_specific_special_tokens add_bos_token add_eos_token trim_offsets "
    "clean_up_tokenization_spaces errors spaces_between_special_tokens chat_template "
    "use_default_system_prompt name_or_path special_tokens_map_file tokenizer_file vocab_size "
    "backend is_local local_files_only use_fast from_slow legacy",
    assumed={
        **dict.fromkeys(["do_basic_tokenize", "clean_text", "remove_space"], True),
        "wordpieces_prefix": "##",
    },
)
_ASKED = "model_max_length", "model_input_names", "truncation_side", "bos_token", "eos_token"
_BERT_TOKENS = {"unk_token": "[UNK]", "sep_token": "[SEP]", "cls_token": "[CLS]"}
_FUNNEL_TOKENS = {"unk_token": "<unk>", "sep_token": "<sep>", "cls_token": "<cls>"}
_WITH_TYPES = ("bert", "electra")  # the tokenizer classes that give the model token types


class ForeignTokenizer(NamedTuple):
    """What a checkpoint's tokenizer files say. Without such files, every field is None."""

    json: str | None = None  # the text of a tokenizer.json
    max_length: int | None = None
    prefix_token: int | None = None  # BOS, or else EOS

    def start_token(self) -> int | None:
        """Returns the BOS token, if the tokenizer puts one before a text, and warns of others."""
        last = json.loads(self.json or "{}").get("post_processor") or {}
        for step in last.get("processors", [last]):
            if step.get("type") == "TemplateProcessing":
                first, *others = (item.get("SpecialToken") for item in step["single"])
                ids = step["special_tokens"][first["id"]]["ids"] if first else []
                added = [token["id"] for token in filter(None, others)] + ids[1:]
                warn_of_ignored(TOKENIZER, *(f"the added token {token}" for token in added))
                return ids[0] if ids else None
        return None


def read_tokenizer(folder: Path, model_type: str, lower_case: bool = False) -> ForeignTokenizer:
    """Reads a checkpoint's tokenizer, with tokenizer_config.json and `lower_case` applied."""
    if not any((folder / name).is_file() for name in (TOKENIZER, "vocab.txt", "merges.txt")):
        return ForeignTokenizer()
    config: ForeignConfig = _KEYS.check(read_foreign(folder / TOKENIZER_CONFIG), TOKENIZER_CONFIG)
    has_config = (folder / TOKENIZER_CONFIG).is_file()
    try:
        if not has_config and (stored := stored_tokenizer(folder)) is not None:
            backend = Tokenizer.from_str(stored)
        else:
            asked = _ask_transformers(folder) if find_spec("transformers") else None
            backend, config = asked or _without_transformers(folder, model_type, config)
        side = config.get("truncation_side") or cut_side(backend)
        backend.no_padding()
        backend.no_truncation()
        if side == "left":  # of a stored truncation, only the side is read again
            backend.enable_truncation(1 << 30, direction=side)
        if lower_case:
            _normalise_first(backend, normalizers.Lowercase())
        plain = json.loads(backend.to_str())
        if has_config and "token_type_ids" not in config["model_input_names"]:
            plain["post_processor"] = _without_types(plain["post_processor"])
        prefix = token_text(config.get("bos_token")) or token_text(config.get("eos_token"))
        length = config.get("model_max_length", config.get("max_len"))
        return ForeignTokenizer(
            json=json.dumps(plain, ensure_ascii=False),
            max_length=length and int(length),
            prefix_token=backend.token_to_id(prefix) if prefix else None,
        )
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise LoopfoldError(
            f"cannot read its tokenizer ({first_line(error)}); put a whole {TOKENIZER} there"
        ) from None


def _ask_transformers(folder: Path) -> tuple[Tokenizer, ForeignConfig] | None:
    """Returns what `AutoTokenizer` makes of a folder, or warns that it fails."""
    answer = None
    if "transformers" not in sys.modules and sys.executable and not hasattr(sys, "frozen"):
        paths = {"PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)}
        command = [sys.executable, "-P", __file__, os.fspath(folder)]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | paths
        )
        answer = None if done.returncode else json.loads(done.stdout.splitlines()[-1])
    try:  # the script may have failed for want of torch, so this process tries too
        text, config = answer or _auto_tokenizer(folder)
    except Exception as error:  # transformers raises many kinds
        log.warning("transformers cannot read the model's tokenizer (%s).", first_line(error))
        return None
    return Tokenizer.from_str(text), config


def _auto_tokenizer(folder: Path) -> tuple[str, ForeignConfig]:
    from transformers import AutoTokenizer

    theirs: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return theirs.backend_tokenizer.to_str(), {name: getattr(theirs, name) for name in _ASKED}


def _without_transformers(
    folder: Path, model_type: str, config: ForeignConfig
) -> tuple[Tokenizer, ForeignConfig]:
    """Does what transformers' classes do, which let their config overrule tokenizer.json."""
    config = {**read_foreign(folder / SPECIAL_TOKENS), **config}
    kind = (config.get("tokenizer_class") or model_type).lower().partition("tokenizer")[0]
    if (stored := stored_tokenizer(folder)) is not None:
        backend: Any = Tokenizer.from_str(stored)
    elif (folder / "vocab.txt").is_file():
        backend = _wordpiece(folder, config, kind)
    else:
        require(kind == "roberta", "its merges.txt needs transformers to be installed")
        backend = _roberta_bpe(folder)
    if kind in (*_WITH_TYPES, "distilbert", "funnel"):
        backend.normalizer = normalizers.BertNormalizer(
            lowercase=config.get("do_lower_case", True),
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        )
    elif kind == "roberta":
        backend.pre_tokenizer.add_prefix_space = config.get("add_prefix_space", False)
    elif kind in ("albert", "xlm-roberta", "xlmroberta", "llama", "qwen2", "gpt2"):
        _warn_of_contradictions(json.loads(backend.to_str()), config)
    added = {n: AddedToken(name) for name, n in read_foreign(folder / ADDED_TOKENS).items()}
    for number, token in config.get("added_tokens_decoder", {}).items():
        added[int(number)] = AddedToken(**token)
    in_order = (added[number] for number in sorted(added))
    backend.add_tokens([token for token in in_order if backend.token_to_id(token.content) is None])
    inputs = ["token_type_ids"] if kind in _WITH_TYPES else []
    return backend, {"model_input_names": inputs, **config}


def _wordpiece(folder: Path, config: ForeignConfig, kind: str) -> Tokenizer:
    usual = _FUNNEL_TOKENS if kind == "funnel" else _BERT_TOKENS
    names: dict[str, Any] = {role: token_text(config.get(role)) or usual[role] for role in usual}
    backend = BertWordPieceTokenizer(str(folder / "vocab.txt"), **names)
    ids, first_type = backend.get_vocab(), CLS_TYPE if kind == "funnel" else 0
    first, separator = ((name, ids[name]) for name in (names["cls_token"], names["sep_token"]))
    backend.post_processor = encoder_template(first, separator, first_type)
    return Tokenizer.from_str(backend.to_str())


def _roberta_bpe(folder: Path) -> Tokenizer:
    backend = ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
    backend.add_special_tokens(["<s>", "</s>"])
    separator, first = ((name, backend.get_vocab()[name]) for name in ("</s>", "<s>"))
    backend.post_processor = processors.RobertaProcessing(separator, first, add_prefix_space=False)
    return Tokenizer.from_str(backend.to_str())


def _warn_of_contradictions(plain: dict[str, Any], config: ForeignConfig) -> None:
    """Names the keys of tokenizer_config.json that the tokenizer.json `plain` contradicts."""
    steps = json.dumps([plain["normalizer"], plain["pre_tokenizer"]])
    spaces = '"Prepend"', '"add_prefix_space": true', '"always"', '"first"'
    found = {
        "do_lower_case": "Lowercase" in steps,
        "keep_accents": "StripAccents" not in steps,
        "add_prefix_space": any(mark in steps for mark in spaces),
    }
    differing = (key for key, value in found.items() if config.get(key, value) != value)
    warn_of_ignored(TOKENIZER_CONFIG, *differing)


def _normalise_first(backend: Any, step: normalizers.Normalizer) -> None:
    backend.normalizer = normalizers.Sequence([step, *filter(None, [backend.normalizer])])


def _without_types(step: Any) -> Any:
    """Changes a post-processor, given as plain data, so that it gives every token the type 0."""
    if step and step["type"] == "BertProcessing":
        template = encoder_template(tuple(step["cls"]), tuple(step["sep"]), first_type=0)
        step = json.loads(template.__getstate__())
    if step and step["type"] == "Sequence":
        step["processors"] = list(map(_without_types, step["processors"]))
    if step and step["type"] == "TemplateProcessing":
        for item in step["single"] + step["pair"]:
            next(iter(item.values()))["type_id"] = 0
    return step


def self_contained(tokenizer_json: str, max_length: int, prefix: str | None = None) -> str:
    """Returns a tokenizer.json that by itself prefixes, truncates and pads as `predict` does."""
    backend = read_backend(tokenizer_json, TOKENIZER)
    backend.enable_truncation(max_length, direction=cut_side(backend))
    pads = (name for name in ("[PAD]", "<pad>") if backend.token_to_id(name) is not None)
    pad: Any = next(pads, backend.id_to_token(0))
    backend.enable_padding(pad_id=backend.token_to_id(pad), pad_token=pad)
    if prefix:
        _normalise_first(backend, normalizers.Prepend(prefix))
    plain, own = json.loads(backend.to_str()), backend.get_vocab(with_added_tokens=False)
    # Only added tokens are looked for in a text, so a special one that is spelt out stays text.
    added = plain["added_tokens"]
    plain["added_tokens"] = [one for one in added if not (one["special"] and one["content"] in own)]
    return json.dumps(plain, ensure_ascii=False)


def prompt_length(tokenizer_json: str | None, prompt: str | None) -> int:
    """Counts the tokens that a prompt puts before a text, with the special token before them."""
    if not (prompt and tokenizer_json):
        return 0
    backend = read_backend(tokenizer_json, TOKENIZER)
    as_plain_text(backend)
    is_special = backend.encode(prompt).special_tokens_mask
    return len(is_special) - sum(is_special[-1:])


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    print(json.dumps(_auto_tokenizer(Path(sys.argv[1]))))
