"""The names of a model folder's files, and the readers of those that need no torch.

Every config that loopfold has stored is read by `read_config`.
"""

import re
from pathlib import Path
from typing import Any

from loopfold import chat_template
from loopfold.config.kinds import KINDS
from loopfold.config.model import ModelConfig
from loopfold.config.records import from_plain
from loopfold.errors import LoopfoldError, require
from loopfold.files import read_record

CONFIG, WEIGHTS = "config.json", "model.safetensors"
TOKENIZER, SENTENCEPIECE = "tokenizer.json", "tokenizer.model"
GENERATION_CONFIG = "generation_config.json"
SENTENCE_MODULES, SENTENCE_CONFIG = "modules.json", "config_sentence_transformers.json"
ONNX_FILES = ("model.onnx", "model.onnx.data", f"onnx_{TOKENIZER}")
# Loading reads these as parts of the model beside them.
LOADED = (TOKENIZER, SENTENCEPIECE, GENERATION_CONFIG, *chat_template.FILES)
_OTHER_SIDE_FILES = (
    *("spiece.model", "sentencepiece.bpe.model", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "additional_chat_templates"),
    *(SENTENCE_MODULES, SENTENCE_CONFIG, "sentence_bert_config.json"),
    *("modeling_loopfold.py", "model.int8.onnx", "int8.json"),
)
_MODULE_FOLDER = re.compile(r"\d+_[A-Z]\w*")  # as sentence-transformers names them: 1_Pooling


def side_files(folder: Path) -> set[str]:
    """Returns the names of the files that must go when another model replaces the folder's."""
    names = {*LOADED, *ONNX_FILES, *_OTHER_SIDE_FILES}
    if (folder / SENTENCE_MODULES).is_file():
        listed = (folder / SENTENCE_MODULES).read_text("utf-8", errors="replace")
        folders = (path.name for path in folder.iterdir() if path.is_dir())
        names |= {n for n in folders if _MODULE_FOLDER.fullmatch(n) and f'"{n}"' in listed}
    return names


def require_files(folder: Path, *names: str) -> None:
    """Refuses a folder that lacks any of these files of a model."""
    for name in names:
        require(
            (folder / name).is_file(),
            f"{folder} has no {name}; give the folder of a model, or of a run that has saved one",
        )


def stored_config(folder: Path) -> tuple[str, ModelConfig]:
    """Returns the kind and the config of the model that `save` wrote to a folder."""
    record = read_record(folder / CONFIG)
    kind = record.pop("model", None)
    require(str(kind) in KINDS, f"{folder} holds a model of the unknown kind {kind!r}")
    require(
        kind != "trunk",
        f"{folder} holds a module of your own, and no code for it; build the module, and give its "
        f"load_state_dict what safetensors.torch.load_file reads from {WEIGHTS}",
    )
    return kind, read_config(record, folder / CONFIG)


def read_config(record: dict[str, Any], source: Path) -> ModelConfig:
    """Returns the config that a stored record describes. Errors name the file `source`."""
    try:
        return from_plain(ModelConfig, record)
    except LoopfoldError as error:
        raise LoopfoldError(f"{source}: {error}") from None


def stored_tokenizer(folder: Path) -> str | None:
    """Returns the text of the folder's tokenizer.json, if it has one."""
    path = folder / TOKENIZER
    return path.read_text("utf-8-sig", errors="replace") if path.is_file() else None
