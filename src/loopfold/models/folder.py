"""Saves a model to a folder, and reads it back.

The folder holds config.json, model.safetensors and, for a model of text, its tokenizer's files.
"""

import errno
import hashlib
import mmap
import os
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Literal, TypeVar
from weakref import WeakSet

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from loopfold.chat_template import read_template, write_template
from loopfold.config.kinds import KINDS
from loopfold.config.model import ModelConfig
from loopfold.config.records import convert, to_plain
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.files import write_record, write_text
from loopfold.folders import exclusive, staged
from loopfold.kernels.cpu.memory import empty_large
from loopfold.kernels.dense import HALVES
from loopfold.kernels.int8 import Int8Weight
from loopfold.launch import launched_rank
from loopfold.models.base import Model
from loopfold.models.int8 import int8_names, require_floats
from loopfold.models.stored import (
    CONFIG,
    LOADED,
    SENTENCEPIECE,
    TOKENIZER,
    WEIGHTS,
    require_files,
    side_files,
    stored_config,
    stored_tokenizer,
)
from loopfold.nn.module_tools import first_change, outline, skeleton
from loopfold.nn.trunk import trunk_of

M = TypeVar("M", bound=Model)
# How a language model's weights are held in memory. "stored experts" is float32, except that
# experts that are stored in bfloat16 stay so, which only the native kernel can run. With "stored",
# every matrix keeps its 16 bits, and is widened while it is used. "shared" does not even copy them.
Form = Literal["float32", "stored experts", "stored", "shared", "int8"]

RANKS_WAIT = 3600  # seconds; under torchrun, a script may have every rank save to one folder
_MAPPED_FILES: WeakSet[mmap.mmap] = WeakSet()


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a model to a folder that `load` and every command can read.

    The write happens whole or not at all, and includes the tokenizer and the chat template.

    Args:
        model: A loopfold model, which may be wrapped by `torch.compile` or DDP. It is refused if it
            was loaded in int8, or if its modules are no longer those that its config builds.
        folder: Where to write it. Any model that is there is replaced.
    """
    replace_model(model, convert(Path, folder, "folder"))


def replace_model(model: nn.Module, folder: Path, kept: Collection[str] = ()) -> None:
    """Saves under the folder's lock, and removes the earlier model's side files except `kept`."""
    model = unwrapped(model)
    require_floats(model, "save")
    require_as_configured(model)
    with exclusive(folder, 0 if launched_rank() is None else RANKS_WAIT):
        has_model = any((folder / name).exists() for name in (CONFIG, WEIGHTS))
        with staged(folder, side_files(folder) - set(kept) if has_model else ()) as scratch:
            write_files(model, model.state_dict(), scratch)
            for name in () if has_model else LOADED:
                require(
                    (scratch / name).exists() or not (folder / name).exists(),
                    f"{folder} has a {name} of no model, which would be loaded as this one's; "
                    "move it, or save to another folder",
                )


def unwrapped(model: nn.Module) -> Model:
    """Returns the model inside torch.compile's and DDP's wrappers, which rename its weights."""
    while not isinstance(model, Model):
        inner = [part for name, part in model.named_children() if name in ("_orig_mod", "module")]
        require(inner, f"cannot save a {type(model).__name__}; give a loopfold model")
        model = inner[0]
    return model


def require_as_configured(model: Model, action: str = "save") -> None:
    """Refuses a model with a change that would be lost, as only config and weights are stored."""
    cls = KINDS[model.kind].model_class()
    with skeleton():
        built = cls(model.config)
    methods = (name for name in dir(cls) if name[:2] != "__" and callable(getattr(cls, name)))
    overridden = (name for name in methods if getattr(type(model), name) != getattr(cls, name))
    stored = built.state_dict().keys()
    extra = (name for name in model.state_dict() if name not in stored)
    name = next(overridden, None) or first_change(model, outline(built)) or next(extra, None)
    require(
        name is None,
        f"cannot {action} this model: its {name} is not what its config builds, so it would become "
        "another model. Put the change in the config, or torch.save its state_dict()",
    )


def write_model(model: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
    """Writes a new model, or a later state of the folder's own. The caller must hold the lock."""
    with staged(folder) as scratch:
        write_files(model, weights, scratch)


def write_files(model: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
    """Fills an empty folder. For a user's own module, it stores the config of the trunk inside."""
    write_weights(weights, folder / WEIGHTS)
    if (tokenizer_json := getattr(model, "tokenizer_json", None)) is not None:
        write_text(folder / TOKENIZER, tokenizer_json)
    if not isinstance(model, Model):
        write_record(folder / CONFIG, {"model": "trunk", **to_plain(trunk_of(model).config)})
        return
    if model.sentencepiece is not None:
        (folder / SENTENCEPIECE).write_bytes(model.sentencepiece)
    write_template(model.chat_template, folder)
    write_record(folder / CONFIG, {"model": model.kind, **to_plain(model.config)})


def write_weights(weights: dict[str, Tensor], path: Path) -> None:
    """Writes a safetensors file, with a copy of each tied weight, which the format cannot share."""
    tensors, seen = {}, set()
    for name, value in weights.items():
        tensors[name] = (value.clone() if value.data_ptr() in seen else value).contiguous().cpu()
        seen.add(value.data_ptr())
    path.write_bytes(b"")
    usual_mode = path.stat().st_mode  # safetensors would let only its owner read it
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        number = int(code[1]) if code else errno.EIO
        raise OSError(number, os.strerror(number)) from None
    path.chmod(usual_mode)


def read_model(folder: Path, form: Form = "float32") -> Model:
    """Reads what `save` wrote. Commands call `open_model`, which also reads other formats."""
    require_files(folder, CONFIG, WEIGHTS)
    kind, config = stored_config(folder)
    weights = read_safetensors(folder / WEIGHTS)
    model = with_weights(KINDS[kind].model_class(), config, weights, folder / WEIGHTS, form)
    if config.vocab_size:
        attach_tokenizer(model, stored_tokenizer(folder), folder)
    return model


def attach_tokenizer(model: Model, tokenizer_json: str | None, folder: Path) -> None:
    """Gives a model its tokenizer, and the folder's chat template and tokenizer.model."""
    model.tokenizer_json, model.chat_template = tokenizer_json, read_template(folder)
    pieces = folder / SENTENCEPIECE
    model.sentencepiece = pieces.read_bytes() if pieces.is_file() else None


def with_weights(
    cls: Callable[[ModelConfig], M],
    config: ModelConfig,
    weights: dict[str, Tensor],
    source: Path,
    form: Form = "float32",
) -> M:
    """Builds a model in eval mode from copies of `weights`, which must fit it exactly."""
    with skeleton():
        model = cls(config)
    wanted = {name: tuple(value.shape) for name, value in model.state_dict().items()}
    found = {name: tuple(value.shape) for name, value in weights.items()}
    for name in wanted | found:
        require(
            wanted.get(name) == found.get(name),
            f"{source} does not fit its config: {name} is {found.get(name, 'absent')}, and "
            f"should be {wanted.get(name, 'absent')}",
        )
    copies: dict[str, Tensor] = {}  # the tensors may map a file that the next save replaces
    matrices = int8_names(model) if config.kind == "language" else set()
    in_int8 = matrices if form == "int8" else ()
    for name, value in weights.items():
        stays = form == "stored experts" and value.ndim == 3 and value.dtype == torch.bfloat16
        stays |= form == "stored" and name in matrices and value.dtype in HALVES
        dtype = value.dtype if stays else torch.float32
        if form == "shared":
            copies[name] = value if name in matrices else value.float()
        elif name in in_int8:
            copies[name] = Int8Weight.of(value, _release_pages)
        else:
            copies[name] = empty_large(value.shape, dtype).copy_(value.detach())
            _release_pages()
    model.load_state_dict(copies, assign=True)
    for name in in_int8:
        model.get_parameter(name).requires_grad = False
    if config.kind == "language" and form in ("stored", "shared"):
        model.input.widens = model.input.embedding.weight.dtype in HALVES
    return model.eval()


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """Returns a file's tensors as views of it, so that loading never holds it beside the model.

    Do not write to the tensors.
    """
    try:
        with path.open("rb") as opened:
            with safe_open(path, "pt") as file:  # which checks that the tensors fill it, end to end
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            is_replaced = not os.path.samestat(os.fstat(opened.fileno()), path.stat())
            if is_replaced or sys.byteorder == "big":
                return tensors
            mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, SafetensorError) as error:
        raise LoopfoldError(
            f"{path} is damaged ({first_line(error)}); restore it from a copy or, in a run "
            "folder, delete it and repeat the train command"
        ) from None
    _MAPPED_FILES.add(mapped)
    start = len(mapped) - sum(tensor.nbytes for tensor in tensors.values())
    for name, like in tensors.items():
        if like.numel():
            flat = torch.frombuffer(mapped, dtype=like.dtype, count=like.numel(), offset=start)
            tensors[name], start = flat.view(like.shape), start + like.nbytes
    return tensors


def _release_pages() -> None:
    """Frees the pages that have been read of the mapped files. They are read again if needed."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapped in _MAPPED_FILES:
            mapped.madvise(mmap.MADV_DONTNEED)


def digest(model: nn.Module, without: str | tuple[()] = ()) -> str:
    """Returns a hash of a sample of each weight, except those whose names start with `without`."""
    sha = hashlib.sha256()
    for weight in (w for name, w in model.state_dict().items() if not name.startswith(without)):
        sample = weight.flatten()[:: weight.numel() // 1024 + 1]
        sha.update((sample.float() if sample.dtype in HALVES else sample).numpy().tobytes())
    return sha.hexdigest()[:16]
