"""`loopfold.load`"""

import logging
import os
from pathlib import Path
from typing import Any

from loopfold.chat_template import read_template
from loopfold.config.cost import FLOAT_BYTES, cost
from loopfold.config.model import ModelConfig
from loopfold.config.records import convert
from loopfold.data.hub import download, is_hub_name, is_known
from loopfold.errors import require
from loopfold.files import read_json
from loopfold.hardware import Hardware
from loopfold.interop import checkpoints, encoders
from loopfold.interop.sentence_models import MODEL, MODULES
from loopfold.interop.settings import Settings
from loopfold.models.folder import CONFIG, read_model

log = logging.getLogger(__name__)


def load(folder: str | os.PathLike[str]) -> Any:
    """Ours or transformers', from a folder or the hub: on the CPU, in float32 and in eval mode."""
    return load_model(folder, to_decode=False)


def load_model(folder: str | os.PathLike[str], to_decode: bool) -> Any:
    """`to_decode` promises that only the native kernel will run it, and without gradients."""
    name = path = Path(convert(Path, folder, "folder"))
    from_hub = not path.exists() and is_hub_name(path.as_posix())
    if from_hub:
        path = download(name.as_posix(), checkpoints.SMALL_FILES, "a folder")
    require(path.is_dir(), f"{name} is not a folder; give the folder of a model or a run")
    given = read_json(path / CONFIG) if (path / CONFIG).is_file() else None
    foreign = isinstance(given, dict) and "model_type" in given and "format_version" not in given
    if from_hub and given and foreign:
        _require_all_settings(name.as_posix(), given, path)
    translated = checkpoints.read_config(given, path, name) if given and foreign else None
    if translated:
        _require_memory(translated[0], name)
    if from_hub:
        for file in checkpoints.WEIGHT_FILES:  # the second format only if the first is missing
            if not (files := checkpoints.weight_files(path)) or not all(map(Path.exists, files)):
                patterns = [file, f"{file}.index.json", file.replace(".", "-*-of-*.")]
                path = download(name.as_posix(), patterns, "a folder")
    if not (given and translated):
        return read_model(path)
    config, tokenizer_json = translated
    model = checkpoints.read_model(given, config, path, name, to_decode)
    model.tokenizer_json, model.chat_template = tokenizer_json, read_template(path)
    return model


def _require_memory(config: ModelConfig, name: object) -> None:
    needed, memory = FLOAT_BYTES * cost(config).parameters, Hardware.choose("cpu").memory
    require(
        memory is None or needed < memory,
        f"{name} needs {needed / 1e9:,.1f} GB in float32, and this machine has "
        f"{(memory or 0) / 1e9:,.1f} GB; choose a smaller model",
    )


def _require_all_settings(name: str, given: Settings, folder: Path) -> None:
    """transformers caches none of the files that say how a model without a head embeds."""
    is_headless = str((given.get("architectures") or ["Model"])[0]).endswith("Model")
    if given["model_type"] in encoders.TYPES and is_headless:
        require(
            is_known(name, MODULES),
            f"the hub cannot be reached, and the cache does not show whether {name} has a "
            f"{MODULES}, which would say how it embeds; load it once with a network, or give "
            f"{folder} for a plain encoder",
        )
    if (folder / MODULES).is_file() and not is_known(name, MODEL):
        log.warning("The cache lacks the %s of %s, so any prompt in it is left out.", MODEL, name)
