"""Which of a language model's weights go into 8 bits, and what such a model cannot do."""

import logging

import torch
from torch import nn

from loopfold.errors import require
from loopfold.kernels.cpu import native
from loopfold.kernels.int8 import REMEDY, Int8Weight
from loopfold.models.inputs import BigramEmbedding
from loopfold.nn.attention.softmax import SwitchHeadAttention
from loopfold.nn.experts import ExpertFeedForward, SoftmaxExperts
from loopfold.nn.layers import Linear

log = logging.getLogger(__name__)

_OWNERS = (
    *(Linear, nn.Embedding, BigramEmbedding),
    *(SwitchHeadAttention, ExpertFeedForward, SoftmaxExperts),
)


def int8_names(model: nn.Module) -> set[str]:
    """Returns the names of the matrices of dense layers, experts, embeddings and the head.

    Routers, folds, norms, learned positions and a user's own parts stay in float32.
    """
    own_parts = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if name and not type(module).__module__.startswith(("loopfold.", "torch."))
    )
    return {
        name
        for prefix, module in model.named_modules()
        for name, weight in module.named_parameters(prefix, recurse=False)
        if weight.ndim > 1 and not name.startswith(own_parts)
        if type(module) in _OWNERS or isinstance(module, ExpertFeedForward)
    }


def is_int8(model: nn.Module) -> bool:
    """Returns whether the model has 8-bit weights."""
    return any(isinstance(weight, Int8Weight) for weight in model.parameters())


def require_floats(model: nn.Module, action: str) -> None:
    """Raises an error that names the `action` if the model has int8 weights."""
    require(not is_int8(model), f"cannot {action} a model that was loaded in int8; {REMEDY}")


def warn_if_portable(device: torch.device) -> None:
    """Warns if int8 weights will run without the native kernel, and so slowly."""
    if device.type != "cpu" or native.kernel() is None:
        log.warning(
            "int8 runs on the portable path, since %s. That saves memory, but is slower than "
            "float32.",
            "the native kernel is " + ("not in use" if device.type == "cpu" else "for CPUs"),
        )
