"""The tensors of a foreign checkpoint."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loopfold.errors import LoopfoldError, require
from loopfold.models.folder import read_safetensors

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # left by DDP and torch.compile


def read_tensors(path: Path) -> dict[str, Tensor]:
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
    return {
        _WRAPPERS.sub("", str(key)): value
        for key, value in data.items()
        if isinstance(value, Tensor)
    }
