"""Loads a model from a folder or the Hugging Face hub, in our format or in transformers'."""

import os
from copy import deepcopy
from pathlib import Path
from typing import TypeVar, cast

import torch

from loopfold.config.cost import FLOAT_BYTES, cost
from loopfold.config.kinds import KINDS
from loopfold.config.model import ModelConfig
from loopfold.config.options import ModelSource
from loopfold.config.records import convert
from loopfold.config.schedule import LoopsOrAuto, loop_counts
from loopfold.data.sources import download, is_hub_name
from loopfold.errors import LoopfoldError, require
from loopfold.files import read_json
from loopfold.folders import settle
from loopfold.hardware import Hardware
from loopfold.interop.weights import WEIGHT_FILES, weight_files
from loopfold.kernels.cpu import native
from loopfold.models.base import Model
from loopfold.models.folder import (
    Form,
    attach_tokenizer,
    read_model,
    require_as_configured,
    unwrapped,
    with_weights,
)
from loopfold.models.int8 import is_int8, require_floats, warn_if_portable
from loopfold.models.stored import CONFIG

M = TypeVar("M", bound=Model)
INT8_BYTES = 17 / 16  # for each weight, with its share of a scale


def load(folder: str | os.PathLike[str], int8: bool = False) -> Model:
    """Loads a model, with its tokenizer and chat template if it has them.

    Args:
        folder: The folder of a saved model or of a run, a checkpoint of transformers or
            sentence-transformers, or the name of one on the Hugging Face hub, such as
            "HuggingFaceTB/SmolLM2-135M".
        int8: Whether to round a language model's matrices to 8 bits. It then needs about a
            quarter of the memory, and can be neither trained nor saved.

    Returns:
        A `LanguageModel`, an `Encoder`, or whichever other model the folder holds: on the CPU, in
        eval mode, and in float32 unless `int8` is set.

    Raises:
        LoopfoldError: If there is no such model, or its files are damaged or not supported.
    """
    folder, int8 = convert(Path, folder, "folder"), convert(bool, int8, "int8")
    model = open_model(folder, Model, int8=int8)
    require(
        model.kind == "language" or not int8,
        f"{folder} is {KINDS[model.kind].noun}, and only a language model loads in int8; "
        "for an encoder, use loopfold shrink --int8",
    )
    return model


def open_model(
    source: ModelSource | Path,
    kind: type[M],
    device: str = "cpu",
    *,
    loops: LoopsOrAuto = None,
    int8: bool = False,
    to_decode: bool = False,
    to_rebuild: bool = False,
    to_freeze: bool = False,
) -> M:
    """Returns a command's model in eval mode on its device, and refuses one that is not a `kind`.

    `loops` is only checked against the layout. With `int8`, the device "auto" means the CPU.
    `to_decode` promises that the model runs only without gradients, so that the native kernel may
    read its experts as they are stored. `to_rebuild` says that it will be trained or exported, and
    `to_freeze` that its matrices will not change, so that they stay in their stored precision.
    """
    source = ModelSource(source) if isinstance(source, Path) else source
    place = Hardware.choose("cpu" if int8 and device == "auto" else device).device
    if source.loaded is None:
        assert source.path
        is_native = to_decode and place.type == "cpu" and native.vectorised(torch.ones(1))
        form: Form = "int8" if int8 else "stored experts" if is_native else "float32"
        model = _read(source.path, "stored" if to_freeze else form)
        model.loaded_from = source.path.absolute() if source.path.is_dir() else source.path
    else:
        model = unwrapped(cast(Model, source.loaded))
        place = model.device if device == "auto" and not int8 else place
        model = _borrowed(model, place, int8, to_rebuild)
    require(
        loops is None or loop_counts(model.config, None if loops == "auto" else loops),
        f"--loops needs a stage with x, and the layout {model.config.layout!r} has none",
    )
    if int8 and model.kind == "language":
        warn_if_portable(place)
    return as_kind(model if model.device == place else model.to(place), kind)


def as_kind(model: Model, kind: type[M]) -> M:
    """Returns the model, unless it is of another kind."""
    if not isinstance(model, kind):
        name, found, wanted = model.loaded_from or "the model", KINDS[model.kind], KINDS[kind.kind]
        raise LoopfoldError(f"{name} is {found.noun}; give {wanted.noun}{wanted.source}")
    return model


def _borrowed(model: Model, place: torch.device, int8: bool, to_rebuild: bool) -> Model:
    """Returns the user's own model if a command can run it as it is, and otherwise a copy."""
    rounds = int8 and model.kind == "language" and not is_int8(model)
    if to_rebuild:
        require_floats(model, "train or export")
    if to_rebuild or rounds:
        require_as_configured(model, "copy")
        copied = with_weights(
            KINDS[model.kind].model_class(),
            model.config,
            model.state_dict(),
            model.loaded_from or Path("the model"),
            "int8" if rounds else "float32",
        )
        copied.tokenizer_json, copied.chat_template = model.tokenizer_json, model.chat_template
        copied.sentencepiece, copied.loaded_from = model.sentencepiece, model.loaded_from
        return copied
    is_ready = model.device == place and not any(part.training for part in model.modules())
    return model if is_ready else deepcopy(model).eval()


def _read(name: Path, form: Form) -> Model:
    """Reads a folder or a hub name. From the hub, the weights come last, after every refusal."""
    folder, from_hub = name, not name.exists() and is_hub_name(name.as_posix())
    if from_hub:
        from loopfold.interop.families import SMALL_FILES

        folder = download(name.as_posix(), SMALL_FILES, "a folder")
    require(folder.is_dir(), f"{name} is not a folder; give the folder of a model or a run")
    settle(folder)
    given = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else None
    if not (isinstance(given, dict) and "model_type" in given and "format_version" not in given):
        folder = _download_weights(name, folder) if from_hub else folder
        return read_model(folder, "float32" if form == "stored experts" else form)

    from loopfold.interop import families  # our own folders need none of its imports

    if from_hub:
        families.require_known_files(given, folder, name.as_posix())
    config, tokenizer_json = families.translate_config(given, folder, name)
    is_half = str(given.get("dtype") or given.get("torch_dtype")).endswith("16")
    _require_memory(config, name, "float32" if form == "stored" and not is_half else form)
    folder = _download_weights(name, folder) if from_hub else folder
    model = families.translate_weights(given, config, folder, name, form)
    attach_tokenizer(model, tokenizer_json, folder)
    return model


def _download_weights(name: Path, folder: Path) -> Path:
    for file in WEIGHT_FILES:  # the second format only if the first is missing
        if not (files := weight_files(folder)) or not all(map(Path.exists, files)):
            patterns = [file, f"{file}.index.json", file.replace(".", "-*-of-*.")]
            folder = download(name.as_posix(), patterns, "a folder")
    return folder


def _require_memory(config: ModelConfig, name: Path, form: Form) -> None:
    rounds = form == "int8" and not config.encoder
    precision, size = ("int8", INT8_BYTES) if rounds else ("float32", FLOAT_BYTES)
    precision, size = ("16 bits", 2) if form == "stored" else (precision, size)
    needed, memory = size * cost(config).parameters, Hardware.choose("cpu").memory
    advice = ", or int8 to generate and score" if form != "int8" and not config.encoder else ""
    require(
        memory is None or needed < memory,
        f"{name} needs {needed / 1e9:,.1f} GB in {precision}, and this machine has "
        f"{(memory or 0) / 1e9:,.1f} GB; choose a smaller model{advice}",
    )
