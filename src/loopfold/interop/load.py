"""`loopfold.load`

Opens a model and its tokenizer for the commands that run it.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from loopfold.chat_template import read_template
from loopfold.config.cost import FLOAT_BYTES, cost
from loopfold.config.kind import kind_named
from loopfold.config.model import ModelConfig
from loopfold.config.records import convert
from loopfold.config.schedule import LoopsOrAuto, loop_counts
from loopfold.data.sources import download, is_hub_name, is_known
from loopfold.errors import LoopfoldError, require
from loopfold.files import read_json
from loopfold.folders import settle
from loopfold.hardware import Hardware
from loopfold.interop import checkpoints
from loopfold.interop.families import encoders
from loopfold.interop.foreign_config import Settings
from loopfold.interop.sentence_models import MODEL, MODULES
from loopfold.kernels.cpu import native
from loopfold.models.base import Model
from loopfold.models.folder import CONFIG, TOKENIZER, Form, read_model, stored_sentencepiece
from loopfold.models.int8 import warn_if_portable

if TYPE_CHECKING:
    from loopfold.data.text.tokenizer import Tokenizer

INT8_BYTES = 17 / 16  # for each weight, with its share of a scale


def load(folder: str | os.PathLike[str], int8: bool = False) -> Any:
    """Ours or transformers', from a folder or the hub: on the CPU, in float32 and in eval mode.

    With `int8`, a language model's matrices are rounded to 8 bits. It then cannot be trained.
    """
    model = load_model(folder, "int8" if convert(bool, int8, "int8") else "float32")
    if int8:
        require(
            model.kind == "language",
            f"{folder} is {kind_named(model.kind).noun}, and only a language model loads in int8; "
            "for an encoder, use loopfold shrink --int8",
        )
        warn_if_portable(model.device)
    return model


def load_model(folder: str | os.PathLike[str], form: Form) -> Any:
    name = path = Path(convert(Path, folder, "folder"))
    from_hub = not path.exists() and is_hub_name(path.as_posix())
    if from_hub:
        path = download(name.as_posix(), checkpoints.SMALL_FILES, "a folder")
    require(path.is_dir(), f"{name} is not a folder; give the folder of a model or a run")
    settle(path)
    given = read_json(path / CONFIG) if (path / CONFIG).is_file() else None
    foreign = isinstance(given, dict) and "model_type" in given and "format_version" not in given
    if from_hub and given and foreign:
        _require_all_settings(name.as_posix(), given, path)
    translated = checkpoints.read_config(given, path, name) if given and foreign else None
    if translated:
        _require_memory(translated[0], name, form)
    if from_hub:
        for file in checkpoints.WEIGHT_FILES:  # the second format only if the first is missing
            if not (files := checkpoints.weight_files(path)) or not all(map(Path.exists, files)):
                patterns = [file, f"{file}.index.json", file.replace(".", "-*-of-*.")]
                path = download(name.as_posix(), patterns, "a folder")
    if not (given and translated):
        return read_model(path, "int8" if form == "int8" else "float32")
    config, tokenizer_json = translated
    model = checkpoints.read_model(given, config, path, name, form)
    model.tokenizer_json, model.chat_template = tokenizer_json, read_template(path)
    model.sentencepiece = stored_sentencepiece(path)
    return model


def _require_memory(config: ModelConfig, name: object, form: Form) -> None:
    is_int8 = form == "int8" and not config.encoder
    precision, size = ("int8", INT8_BYTES) if is_int8 else ("float32", FLOAT_BYTES)
    needed, memory = size * cost(config).parameters, Hardware.choose("cpu").memory
    advice = ", or int8 to generate and score" if form != "int8" and not config.encoder else ""
    require(
        memory is None or needed < memory,
        f"{name} needs {needed / 1e9:,.1f} GB in {precision}, and this machine has "
        f"{(memory or 0) / 1e9:,.1f} GB; choose a smaller model{advice}",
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
    require(
        not (folder / MODULES).is_file() or is_known(name, MODEL),
        f"the hub cannot be reached, and the cache does not show whether {name} has a {MODEL}, "
        f"which may hold a prompt; load it once with a network, or give {folder} to go without",
    )


M = TypeVar("M", bound=Model)


def open_model(
    folder: Path,
    device: str = "cpu",
    loops: LoopsOrAuto = None,
    to_decode: bool = False,
    int8: bool = False,
) -> Model:
    """`to_decode` promises that it runs only without gradients. int8 is a CPU's unless told."""
    place = Hardware.choose("cpu" if int8 and device == "auto" else device).device
    is_native = to_decode and place.type == "cpu" and native.vectorised(torch.ones(1)) is not None
    model = load_model(folder, "int8" if int8 else "stored experts" if is_native else "float32")
    if int8 and model.kind == "language":
        warn_if_portable(place)
    if place.type != "cpu":
        model.to(place)
    require(
        loops is None or loop_counts(model.config, None if loops == "auto" else loops),
        f"--loops needs a stage with x, and the layout {model.config.layout!r} has none",
    )
    return model


def as_kind(model: Model, wanted: type[M], folder: object) -> M:
    if not isinstance(model, wanted):
        found, other = kind_named(model.kind), kind_named(wanted.kind)
        raise LoopfoldError(f"{folder} is {found.noun}; give {other.noun}{other.source}")
    return model


def tokenizer_of(model: Model, folder: Path) -> "Tokenizer":
    from loopfold.data.text.tokenizer import Tokenizer

    text = tokenizer_json_of(model, folder)
    tokenizer = Tokenizer.from_json(text, folder / TOKENIZER, model.config.end_token)
    tokenizer.chat, tokenizer.start = model.chat_template, model.config.start_token
    model.config.require_vocabulary(tokenizer.size, folder / TOKENIZER)
    return tokenizer


def tokenizer_json_of(model: Model, folder: Path) -> str:
    if model.tokenizer_json is None:
        raise LoopfoldError(
            f"{folder} has no {TOKENIZER}, so it takes only ids; put its tokenizer there"
        )
    return model.tokenizer_json
