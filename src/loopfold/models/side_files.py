"""The files beside a model's config and weights that describe that model, and no later one."""

import re
from pathlib import Path

from loopfold import chat_template

TOKENIZER, SENTENCEPIECE = "tokenizer.json", "tokenizer.model"
GENERATION_CONFIG = "generation_config.json"
# Loading takes these for the model's own.
LOADED = (TOKENIZER, SENTENCEPIECE, GENERATION_CONFIG, *chat_template.FILES)
GRAPH = ("model.onnx", "model.onnx.data", f"onnx_{TOKENIZER}")
SENTENCE_SETTINGS = "config_sentence_transformers.json"
_MODULES = "modules.json"
_OTHERS = (
    *("spiece.model", "sentencepiece.bpe.model", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "additional_chat_templates"),
    *(_MODULES, SENTENCE_SETTINGS, "sentence_bert_config.json"),
    *("modeling_loopfold.py", "model.int8.onnx", "int8.json"),
)
_MODULE_FOLDER = re.compile(r"\d+_[A-Z]\w*")  # as sentence-transformers names them: 1_Pooling


def side_files(folder: Path) -> set[str]:
    """Returns the names that go with the model in `folder` when another takes its place."""
    names = {*LOADED, *GRAPH, *_OTHERS}
    if (folder / _MODULES).is_file():
        listed = (folder / _MODULES).read_text("utf-8", errors="replace")
        folders = (path.name for path in folder.iterdir() if path.is_dir())
        names |= {n for n in folders if _MODULE_FOLDER.fullmatch(n) and f'"{n}"' in listed}
    return names
