"""Opens a model and its tokenizer for the commands that run it."""

from pathlib import Path
from typing import TypeVar

import torch

from loopfold.config.kind import kind_named
from loopfold.config.schedule import LoopsOrAuto, loop_counts
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.errors import LoopfoldError, require
from loopfold.hardware import Hardware
from loopfold.interop.loading import load_model
from loopfold.kernels.cpu import native
from loopfold.models.base import Model
from loopfold.models.folder import TOKENIZER
from loopfold.models.int8 import warn_if_portable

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


def tokenizer_of(model: Model, folder: Path) -> Tokenizer:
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
