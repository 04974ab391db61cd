"""Reads the tensors of a foreign checkpoint, and matches their names with ours."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from loopfold.config.model import ModelConfig
from loopfold.errors import LoopfoldError, require
from loopfold.files import read_json
from loopfold.models.folder import read_safetensors
from loopfold.models.stored import CONFIG, WEIGHTS
from loopfold.nn.module_tools import skeleton

Weights = dict[str, Tensor]

WEIGHT_FILES = WEIGHTS, "pytorch_model.bin"  # each is whole, or in shards with an index
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # left by DDP and torch.compile


def weight_files(folder: Path) -> list[Path]:
    """Returns the file of a checkpoint's weights, or all its shards."""
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            listed = read_json(index)
            shards: Any = listed.get("weight_map") if isinstance(listed, dict) else None
            require(isinstance(shards, dict), f"{index} has no weight_map; restore it")
            return [folder / Path(shard).name for shard in sorted(set(map(str, shards.values())))]
    return []


def read_tensors(path: Path) -> Weights:
    """Returns the state dict in a safetensors or torch file, however it is wrapped."""
    require(path.is_file(), f"{path} is not a file; give a safetensors or torch checkpoint")
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        data: Any = (
            read_safetensors(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        )
    except Exception:  # a damaged pickle can raise anything
        raise LoopfoldError(
            f"{path} is damaged, or holds more than tensors; save the model's state_dict() alone"
        ) from None
    for wrapper in ("state", "model", "state_dict", "model_state_dict"):
        if isinstance(data, dict) and isinstance(data.get(wrapper), dict):
            data = data[wrapper]
    require(isinstance(data, dict), f"{path} holds no state_dict")
    tensors = {key: value for key, value in data.items() if isinstance(value, Tensor)}
    return {_WRAPPERS.sub("", str(key)): tensor for key, tensor in tensors.items()}


def names_of(cls: Callable[[ModelConfig], nn.Module], config: ModelConfig) -> list[str]:
    """Returns the names of a model's weights, without allocating them."""
    with skeleton():
        return list(cls(config).state_dict())


def require_match(wanted: Iterable[str], found: Iterable[str], who: str) -> None:
    """Refuses a checkpoint that lacks weights or has too many. `who` starts the message."""
    wanted, found = set(wanted), set(found)
    for keys, problem in ((wanted - found, "lacks"), (found - wanted, "has no place for")):
        more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
        require(
            not keys,
            f"{who} {problem} the weights {', '.join(sorted(keys)[:3])}{more}; check "
            f"'architectures' and the sizes in its {CONFIG}",
        )


def renamed(name: str, parts: Mapping[str, str]) -> str:
    """Returns `name` with each key of `parts` replaced by its value, in their order."""
    for old, new in parts.items():
        name = name.replace(old, new)
    return name


def drop_tied_head(tensors: Weights, table: str, config: ModelConfig, name: Path) -> None:
    """Removes a tied head's copy of the embeddings, which are named `table`, if they agree."""
    if config.tied_head and (head := tensors.pop("lm_head.weight", None)) is not None:
        require(
            torch.equal(head, tensors.setdefault(table, head)),
            f"{name} has tie_word_embeddings, but its lm_head differs from its embeddings",
        )
