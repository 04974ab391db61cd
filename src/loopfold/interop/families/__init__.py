"""Reads a model from the folder that transformers saves."""

from pathlib import Path
from types import ModuleType
from typing import Any

from loopfold import chat_template
from loopfold.config.model import ModelConfig
from loopfold.data.sources import is_known
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.interop import sentence_models
from loopfold.interop.export import transformers_folder as exported
from loopfold.interop.families import encoders, gpt2, llama
from loopfold.interop.foreign_config import Settings
from loopfold.interop.tokenizers import TOKENIZER_FILES
from loopfold.interop.weights import WEIGHT_FILES, read_tensors, weight_files
from loopfold.models.encoder import Encoder
from loopfold.models.folder import Form, with_weights
from loopfold.models.language import LanguageModel
from loopfold.models.stored import (
    CONFIG,
    GENERATION_CONFIG,
    SENTENCE_CONFIG,
    SENTENCE_MODULES,
    SENTENCEPIECE,
)

SMALL_FILES = [CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, *sentence_models.FILES]
SMALL_FILES += [chat_template.OURS, chat_template.JINJA, chat_template.FOR_TOOLS, SENTENCEPIECE]

# Each has `read_config` and `read_weights`.
_READERS: dict[str, ModuleType] = {
    kind: reader for reader in (encoders, llama, gpt2, exported) for kind in reader.TYPES
}
_MALFORMED = KeyError, IndexError, TypeError, ValueError, AttributeError, ZeroDivisionError


def translate_config(given: Settings, folder: Path, name: object) -> tuple[ModelConfig, str | None]:
    """Our config and tokenizer.json. It needs no weights, so a refusal spares their download."""
    kind = str(given.get("model_type"))
    require(
        kind in _READERS,
        f"{name} is a model of the type {kind!r:.40}, which is not supported; the supported types "
        f"are {', '.join(_READERS)}",
    )
    try:
        return _READERS[kind].read_config(given, folder)
    except LoopfoldError as error:
        raise LoopfoldError(f"{name}: {error}") from None
    except _MALFORMED as error:
        raise LoopfoldError(
            f"{name}: its {CONFIG} lacks a setting, or has a wrong one ({first_line(error)})"
        ) from None


def translate_weights(
    given: Settings, config: ModelConfig, folder: Path, name: object, form: Form
) -> Any:
    kind, files = given["model_type"], weight_files(folder)
    require(files, f"{name} has no {' or '.join(WEIGHT_FILES)}; give a folder with weights")
    tensors = {key: tensor for file in files for key, tensor in read_tensors(file).items()}
    weights = _READERS[kind].read_weights(tensors, given, config, name)
    if config.encoder and config.encoder.summary_layers:
        weights |= sentence_models.SentenceFiles(folder).weights()
    cls: Any = Encoder if config.encoder else LanguageModel
    if form == "stored experts" and kind not in llama.TYPES:  # it may have a user's own parts
        form = "float32"
    return with_weights(cls, config, weights, Path(str(name)), form)


def require_known_files(given: Settings, folder: Path, name: str) -> None:
    """Refuses a hub model if the cache cannot tell whether it has the files that say how it embeds.

    transformers caches none of those files, so without a network their absence proves nothing.
    """
    modules, prompts = SENTENCE_MODULES, SENTENCE_CONFIG
    is_headless = str((given.get("architectures") or ["Model"])[0]).endswith("Model")
    if given["model_type"] in encoders.TYPES and is_headless:
        require(
            is_known(name, modules),
            f"the hub cannot be reached, and the cache does not show whether {name} has a "
            f"{modules}, which would say how it embeds; load it once with a network, or give "
            f"{folder} for a plain encoder",
        )
    require(
        not (folder / modules).is_file() or is_known(name, prompts),
        f"the hub cannot be reached, and the cache does not show whether {name} has a {prompts}, "
        f"which may hold a prompt; load it once with a network, or give {folder} to go without",
    )
