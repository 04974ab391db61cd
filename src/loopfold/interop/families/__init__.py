"""Reads a checkpoint of transformers as one of our models.

Each family of architectures has a module here, with its config and its mapping of weights' names.
"""

from pathlib import Path
from typing import Protocol

from loopfold import chat_template
from loopfold.config.model import ModelConfig
from loopfold.data.sources import is_known
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.interop import sentence_models, tokenizers
from loopfold.interop.export import transformers_folder
from loopfold.interop.families import bert, gpt2, llama, modernbert
from loopfold.interop.foreign_config import ForeignConfig
from loopfold.interop.weights import WEIGHT_FILES, Weights, read_tensors, weight_files
from loopfold.models.base import Model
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


class Family(Protocol):
    """What a family provides, as a module or an `EncoderFamily`. `given` is its config.json."""

    def read_config(self, given: ForeignConfig, folder: Path) -> tuple[ModelConfig, str | None]:
        """Returns our config, and the text of a tokenizer.json if the folder has a tokenizer."""

    def read_weights(
        self, tensors: Weights, given: ForeignConfig, config: ModelConfig, name: Path
    ) -> Weights:
        """Returns the checkpoint's tensors with our names and shapes. Errors call it `name`."""


ENCODERS = bert.FAMILIES | {"modernbert": modernbert.MODERNBERT}
FAMILIES: dict[str, Family] = {  # by the model_type in config.json
    **ENCODERS,
    **dict.fromkeys(llama.DEFAULTS, llama),
    "gpt2": gpt2,
    transformers_folder.MODEL_TYPE: transformers_folder,
}
# Everything that is downloaded before the weights.
SMALL_FILES = [CONFIG, GENERATION_CONFIG, SENTENCEPIECE]
SMALL_FILES += [*tokenizers.FILES, *chat_template.FILES, *sentence_models.FILES]
_MALFORMED = KeyError, IndexError, TypeError, ValueError, AttributeError, ZeroDivisionError


def translate_config(
    given: ForeignConfig, folder: Path, name: Path
) -> tuple[ModelConfig, str | None]:
    """Returns a checkpoint's config and tokenizer.json as ours. It reads no weights."""
    model_type = str(given["model_type"])
    require(
        model_type in FAMILIES,
        f"{name} is a model of the type {model_type!r:.40}, which is not supported; the supported "
        f"types are {', '.join(FAMILIES)}",
    )
    try:
        return FAMILIES[model_type].read_config(given, folder)
    except LoopfoldError as error:
        raise LoopfoldError(f"{name}: {error}") from None
    except _MALFORMED as error:
        raise LoopfoldError(
            f"{name}: its {CONFIG} lacks a setting, or has a wrong one ({first_line(error)})"
        ) from None


def translate_weights(
    given: ForeignConfig, config: ModelConfig, folder: Path, name: Path, form: Form
) -> Model:
    """Builds the model of `config` from a checkpoint's weights."""
    family, files = FAMILIES[given["model_type"]], weight_files(folder)
    require(files, f"{name} has no {' or '.join(WEIGHT_FILES)}; give a folder with weights")
    tensors = {key: tensor for file in files for key, tensor in read_tensors(file).items()}
    weights = family.read_weights(tensors, given, config, name)
    if config.encoder:
        if config.encoder.summary_layers:
            weights |= sentence_models.SentenceFiles(folder).layer_weights()
        return with_weights(Encoder, config, weights, name)
    if form == "stored experts" and family is not llama:  # an export may have a user's own parts
        form = "float32"
    return with_weights(LanguageModel, config, weights, name, form)


def require_known_files(given: ForeignConfig, folder: Path, name: str) -> None:
    """Refuses a hub model if the cache cannot tell whether it has the files that say how it embeds.

    transformers caches none of those files, so without a network their absence proves nothing.
    """
    unknown = f"the hub cannot be reached, and the cache does not show whether {name} has a"
    is_headless = str((given.get("architectures") or ["Model"])[0]).endswith("Model")
    if str(given["model_type"]) in ENCODERS and is_headless:
        require(
            is_known(name, SENTENCE_MODULES),
            f"{unknown} {SENTENCE_MODULES}, which would say how it embeds; load it once with a "
            f"network, or give {folder} for a plain encoder",
        )
    require(
        not (folder / SENTENCE_MODULES).is_file() or is_known(name, SENTENCE_CONFIG),
        f"{unknown} {SENTENCE_CONFIG}, which may hold a prompt; load it once with a network, or "
        f"give {folder} to go without",
    )
