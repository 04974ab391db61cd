"""A model folder: config.json, model.safetensors and, for text, tokenizer.json.

Weights as views of their file, so that loading never holds the file beside the model.

The files beside a model's config and weights that describe that model, and no later one.
"""

import errno
import hashlib
import mmap
import os
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, TypeVar
from weakref import WeakSet

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from loopfold import chat_template
from loopfold.chat_template import read_template, write_template
from loopfold.config.kind import kind_named
from loopfold.config.model import ModelConfig
from loopfold.config.records import convert, from_plain, to_plain
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.files import atomic, read_record, write_record, write_text
from loopfold.folders import exclusive, staged
from loopfold.kernels.cpu.memory import empty_large
from loopfold.kernels.int8 import Int8Weight
from loopfold.launch import launched_rank
from loopfold.models.base import Model
from loopfold.models.int8 import int8_names, require_floats
from loopfold.nn.module_tools import first_change, outline, skeleton
from loopfold.nn.trunk import trunk_of
from loopfold.registry import MODELS, find

_MAPS: WeakSet[mmap.mmap] = WeakSet()


def map_safetensors(path: Path) -> dict[str, Tensor]:
    """Equals `safetensors.torch.load_file`. Do not write to the tensors."""
    with path.open("rb") as opened:
        with safe_open(path, "pt") as file:  # which checks that the tensors fill it, end to end
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        is_replaced = not os.path.samestat(os.fstat(opened.fileno()), path.stat())
        if is_replaced or sys.byteorder == "big":
            return tensors
        mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)
    _MAPS.add(mapped)
    start = len(mapped) - sum(tensor.nbytes for tensor in tensors.values())
    for name, like in tensors.items():
        if like.numel():
            flat = torch.frombuffer(mapped, dtype=like.dtype, count=like.numel(), offset=start)
            tensors[name], start = flat.view(like.shape), start + like.nbytes
    return tensors


def release_pages() -> None:
    """Lets go of what has been read of those files. Whatever is needed again is read again."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapped in _MAPS:
            mapped.madvise(mmap.MADV_DONTNEED)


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


CONFIG, WEIGHTS = "config.json", "model.safetensors"
RANKS_WAIT = 3600  # seconds; under torchrun, a script may have every rank save to one folder

M = TypeVar("M", bound=Model)
# How a language model's weights are held.
# The second leaves experts in bfloat16, which only the native kernel can run.
Form = Literal["float32", "stored experts", "int8"]


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the model, with its tokenizer if it has one, over any model that is there."""
    replace_model(model, Path(convert(Path, folder, "folder")))


def replace_model(model: nn.Module, folder: Path, kept: Collection[str] = ()) -> None:
    """Saves under the folder's lock. The earlier model's side files go, except those in `kept`."""
    model = _unwrapped(model)
    require_floats(model, "save")
    _require_as_configured(model)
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


def write_model(model: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
    """Writes a new model, or a later state of the folder's own. The caller must hold the lock."""
    with staged(folder) as scratch:
        write_files(model, weights, scratch)


def write_files(model: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
    """Fills an empty folder. Of a user's own module, the config is its trunk's."""
    kind, config = "trunk", trunk_of(model).config
    if isinstance(model, Model):
        kind, config = model.kind, model.config
    write_weights(weights, folder / WEIGHTS)
    if (tokenizer_json := getattr(model, "tokenizer_json", None)) is not None:
        write_text(folder / TOKENIZER, tokenizer_json)
    write_sentencepiece(getattr(model, "sentencepiece", None), folder)
    write_template(getattr(model, "chat_template", None), folder)
    write_record(folder / CONFIG, {"model": kind, **to_plain(config)})


def write_weights(weights: dict[str, Tensor], path: Path) -> None:
    tensors, seen = {}, set()
    for name, value in weights.items():  # safetensors refuses tied weights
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


def _unwrapped(model: nn.Module) -> Model:
    """The model inside torch.compile's and DDP's wrappers, which rename its weights."""
    while not isinstance(model, Model):
        inner = [part for name, part in model.named_children() if name in ("_orig_mod", "module")]
        require(inner, f"cannot save a {type(model).__name__}; give a loopfold model")
        model = inner[0]
    return model


def _require_as_configured(model: Model) -> None:
    """Only the config and the weights are stored, so any other change would be lost."""
    cls = find(kind_named(model.kind).model)
    with skeleton():
        built = cls(model.config)
    methods = (name for name in dir(cls) if name[:2] != "__" and callable(getattr(cls, name)))
    overridden = (name for name in methods if getattr(type(model), name) != getattr(cls, name))
    stored = built.state_dict().keys()
    extra = (name for name in model.state_dict() if name not in stored)
    name = next(overridden, None) or first_change(model, outline(built)) or next(extra, None)
    require(
        name is None,
        f"cannot save this model: its {name} is not what its config builds, so it would load as "
        "another model. Put the change in the config, or torch.save its state_dict()",
    )


def read_model(folder: Path, form: Form = "float32") -> Model:
    """What `save` wrote."""
    for name in (CONFIG, WEIGHTS):
        require(
            (folder / name).is_file(),
            f"{folder} has no {name}; give the folder of a model, or of a run that has saved one",
        )
    data = read_record(folder / CONFIG)
    kind = data.pop("model", None)
    require(str(kind) in MODELS, f"{folder} holds a model of the unknown kind {kind!r}")
    require(
        kind_named(kind).model,
        f"{folder} holds a module of your own, and no code for it; build the module, and give its "
        f"load_state_dict what safetensors.torch.load_file reads from {WEIGHTS}",
    )
    config = read_config(data, folder / CONFIG)
    weights = read_safetensors(folder / WEIGHTS)
    model = with_weights(find(kind_named(kind).model), config, weights, folder / WEIGHTS, form)
    if config.vocab_size:
        model.tokenizer_json, model.chat_template = stored_tokenizer(folder), read_template(folder)
        model.sentencepiece = stored_sentencepiece(folder)
    return model


def stored_sentencepiece(folder: Path) -> bytes | None:
    path = folder / SENTENCEPIECE
    return path.read_bytes() if path.is_file() else None


def write_sentencepiece(content: bytes | None, folder: Path) -> None:
    if content is not None:
        with atomic(folder / SENTENCEPIECE) as partial:
            partial.write_bytes(content)


def stored_tokenizer(folder: Path) -> str | None:
    path = folder / TOKENIZER
    return path.read_text("utf-8-sig", errors="replace") if path.is_file() else None


def read_config(data: dict[str, Any], source: Path) -> ModelConfig:
    try:
        return from_plain(ModelConfig, data)
    except LoopfoldError as error:
        raise LoopfoldError(f"{source}: {error}") from None


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return map_safetensors(path)
    except (OSError, SafetensorError) as error:
        raise LoopfoldError(
            f"{path} is damaged ({first_line(error)}); restore it from a copy or, in a run "
            "folder, delete it and repeat the train command"
        ) from None


def with_weights(
    cls: Callable[[ModelConfig], M],
    config: ModelConfig,
    weights: dict[str, Tensor],
    source: Path,
    form: Form = "float32",
) -> M:
    """Builds a model around `weights`, which must fit it exactly."""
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
    # Copies, because the tensors may map a file that the next save replaces.
    copies: dict[str, Tensor] = {}
    small = int8_names(model) if form == "int8" and config.kind == "language" else ()
    for name, value in weights.items():
        stays = form == "stored experts" and value.ndim == 3 and value.dtype == torch.bfloat16
        dtype = value.dtype if stays else torch.float32
        if name in small:
            copies[name] = Int8Weight.of(value, release_pages)
        else:
            copies[name] = empty_large(value.shape, dtype).copy_(value.detach())
            release_pages()
    model.load_state_dict(copies, assign=True)
    for name in small:
        model.get_parameter(name).requires_grad = False
    model.eval()
    return model


def digest(model: nn.Module, without: str | tuple[()] = ()) -> str:
    """Tells one model from another, by a sample of each weight whose name does not begin so."""
    sha = hashlib.sha256()
    for weight in (w for name, w in model.state_dict().items() if not name.startswith(without)):
        sha.update(weight.flatten()[:: weight.numel() // 1024 + 1].numpy().tobytes())
    return sha.hexdigest()[:16]
