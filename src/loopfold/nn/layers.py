"""The small layers and their initialisation: linear maps, the MLP, norms and positions."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.feed_forward import MLP
from loopfold.config.model import Init
from loopfold.config.stage import Norm
from loopfold.errors import require
from loopfold.kernels.dense import gelu_tanh_, linear
from loopfold.kernels.rowwise import normalised, rms_norm, squared_relu
from loopfold.nn.sequence import BlockContext, FixedSequenceInfo, SequenceInfo


class InitScales(NamedTuple):
    """The initial scales of a block's matrices. A standard deviation is scale / √fan-in."""

    inner: float
    output: float  # of the matrices that write to the residual stream
    unit_experts: bool = False
    redraw: Callable[[nn.Module], None] | None = None  # initialises a block again once it is built

    @classmethod
    def of(cls, init: Init, depth: int, blocks: int) -> "InitScales":
        """Returns the scales for a trunk with so many blocks, and `depth` visits in all."""
        if init == "zero-output":
            return cls(1.0, 0.0)
        scale = (2 / depth) ** 0.5
        redraw = partial(init_like_gpt2, count=blocks) if init == "gpt2" else None
        unit_experts = init == "moeut-unit-experts"
        return cls(scale, scale, unit_experts, init_like_bert if init == "bert" else redraw)


class Linear(nn.Linear):
    """An `nn.Linear` whose weights start with a standard deviation of scale / √fan-in."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False, scale: float = 1) -> None:
        self.std = scale / inputs**0.5
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class TiedLinear(nn.Module):
    """A head that uses the embedding's weight without owning it, so that it is stored once."""

    def __init__(self, embedding: nn.Embedding, bias: bool) -> None:
        super().__init__()
        self._tied = (embedding,)
        self.bias = nn.Parameter(torch.zeros(embedding.num_embeddings)) if bias else None

    @property
    def weight(self) -> Tensor:
        return self._tied[0].weight

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def build_head(embedding: nn.Embedding, width: int, tied: bool, bias: bool) -> Linear | TiedLinear:
    """Returns a layer that gives a logit for each token of `embedding`."""
    return TiedLinear(embedding, bias) if tied else Linear(width, embedding.num_embeddings, bias)


def init_like_gpt2(block: nn.Module, count: int) -> None:
    """Draws the dense matrices of one of `count` blocks again, with GPT-2's fixed deviations."""
    for name, module in block.named_modules():
        if isinstance(module, Linear):
            writes = name.endswith((".output", ".down"))
            module.std = 0.02 / (2 * count) ** 0.5 if writes else 0.02
            module.reset_parameters()


def init_like_bert(model: nn.Module) -> None:
    """Draws dense matrices and tables again, from a normal of deviation 0.02 cut at twice that.

    It leaves out the blocks within `model`, which have had this already.
    """
    for name, module in model.named_modules():
        if ".blocks." in name or not isinstance(module, nn.Linear | nn.Embedding):
            continue
        if not module.weight.is_meta:
            nn.init.trunc_normal_(module.weight, std=0.02, a=-0.04, b=0.04)


class Positions(nn.Embedding):
    """A table with a learned vector for each position."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)

    def of(self, info: SequenceInfo) -> Tensor:
        """Returns the vectors [batch or 1, sequence, width] of the states' positions."""
        positions = info.positions * info.real
        may_pass = info.cached or (info.size - 1) * info.stride >= self.num_embeddings
        if may_pass and not isinstance(info, FixedSequenceInfo):  # `Replay` has checked its length
            require(
                positions.max() < self.num_embeddings,
                f"the input is longer than the model's {self.num_embeddings} learned positions",
            )
        return self(positions)


class RMSNorm(nn.RMSNorm):
    """An `nn.RMSNorm` that runs on the native kernel where it can."""

    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class UnitNorm(nn.Module):
    """An RMS norm without weights, which therefore takes states of any width."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return normalised(x, self.eps)


def build_norm(config: Norm | None, width: int) -> nn.Module:
    """Returns the norm that the config describes, or the identity for None."""
    if config is None:
        return nn.Identity()
    if config.kind == "unit":
        return UnitNorm(config.eps)
    return (nn.LayerNorm if config.kind == "layer" else RMSNorm)(width, eps=config.eps)


# An activation is given a fresh tensor, which it may overwrite.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": squared_relu,
    "gelu": F.gelu,
    "gelu_tanh": gelu_tanh_,
    "silu": F.silu,
    "tanh": torch.tanh,
}


class DenseFeedForward(nn.Module):
    """The usual two-layer MLP, which may be gated as in SwiGLU."""

    def __init__(self, width: int, config: MLP, scales: InitScales) -> None:
        super().__init__()
        assert config.hidden
        self.activation = config.activation
        self.gate = (
            Linear(width, config.hidden, config.bias, scales.inner) if config.gated else None
        )
        self.up = Linear(width, config.hidden, config.bias, scales.inner)
        self.down = Linear(config.hidden, width, config.bias, scales.output)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"

    def forward(
        self, routing: Tensor, x: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Any]]:
        activate = ACTIVATIONS[self.activation]
        hidden = scope.through("up", self.up, x)
        if self.gate is None:
            hidden = activate(hidden)
        else:
            hidden = activate(scope.through("gate", self.gate, x)) * hidden
        return scope.through("down", self.down, hidden), {}
