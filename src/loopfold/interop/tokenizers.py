"""A checkpoint's tokenizer as one tokenizer.json, with its other files' settings applied.

What transformers' `AutoTokenizer` makes of a folder.

Importing transformers beside torch takes seconds, and 100 MB for good. So unless it is imported
already, this file runs as a script in a process of its own, which is kept from importing torch.
"""

import json
import logging
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from loopfold.errors import LoopfoldError, first_line
from loopfold.interop.foreign_config import Keys, Settings, read_settings
from loopfold.models.stored import TOKENIZER

log = logging.getLogger(__name__)


ASKED = "model_max_length", "model_input_names", "truncation_side", "bos_token", "eos_token"


def ask_transformers(folder: Path) -> dict[str, Any]:
    """Returns the tokenizer's `json` and its `settings`, or else an `error`."""
    if "transformers" in sys.modules or not sys.executable or hasattr(sys, "frozen"):
        return _answer(folder)
    paths = {"PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)}
    command = [sys.executable, "-P", __file__, os.fspath(folder)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | paths
    )
    return _answer(folder) if done.returncode else json.loads(done.stdout.splitlines()[-1])


def _answer(folder: Path) -> dict[str, Any]:
    from transformers import AutoTokenizer

    try:
        theirs: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        settings = {name: getattr(theirs, name) for name in ASKED}
        return {"json": theirs.backend_tokenizer.to_str(), "settings": settings}
    except Exception as error:  # transformers raises many kinds
        return {"error": str(error).strip().partition("\n")[0]}


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    answer = _answer(Path(sys.argv[1]))
    print(json.dumps(answer))
    sys.exit("error" in answer)  # perhaps for want of torch, so the caller tries too


SETTINGS, ROLES, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TOKENIZER_FILES = [TOKENIZER, SETTINGS, ROLES, ADDED, "vocab.txt", "vocab.json", "merges.txt"]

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


class Vocabulary(NamedTuple):
    """What a checkpoint's tokenizer files say."""

    json: str | None = None
    max_length: int | None = None
    prefix_token: int | None = None  # BOS, or else EOS


def read_vocabulary(folder: Path, family: str, lower_case: bool = False) -> Vocabulary:
    if not any((folder / name).is_file() for name in (TOKENIZER, "vocab.txt", "merges.txt")):
        return Vocabulary()
    from loopfold.interop import tokenizer_edits as edits  # tokenizers is only needed for text

    settings: Settings = _KEYS.check(read_settings(folder / SETTINGS), SETTINGS)
    has_settings = (folder / SETTINGS).is_file()
    try:
        if (folder / TOKENIZER).is_file() and not has_settings:
            backend = edits.read_file(folder / TOKENIZER)
        elif find_spec("transformers") and (asked := _ask_transformers(folder)):
            backend, settings = asked
        else:
            settings = {**read_settings(folder / ROLES), **settings}
            backend, settings = edits.rebuilt(
                folder, family, settings, read_settings(folder / ADDED)
            )
        edits.apply_settings(backend, settings, lower_case)
        prefix = edits.token_of(settings, "bos_token") or edits.token_of(settings, "eos_token")
        length = settings.get("model_max_length", settings.get("max_len"))
        plain = json.loads(backend.to_str())
        if has_settings and "token_type_ids" not in settings["model_input_names"]:
            plain["post_processor"] = edits.without_types(plain["post_processor"])
        return Vocabulary(
            json=json.dumps(plain, ensure_ascii=False),
            max_length=length and int(length),
            prefix_token=backend.token_to_id(prefix) if prefix else None,
        )
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise LoopfoldError(
            f"cannot read its tokenizer ({first_line(error)}); put a whole {TOKENIZER} there"
        ) from None


def _ask_transformers(folder: Path) -> tuple[Any, Settings] | None:
    from tokenizers import Tokenizer

    answer = ask_transformers(folder)
    if "error" in answer:
        log.warning("transformers cannot read the model's tokenizer (%s).", answer["error"])
        return None
    return Tokenizer.from_str(answer["json"]), answer["settings"]
