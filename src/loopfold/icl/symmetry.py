"""Keeps the weights of a dense learner tied across the coordinates of x, for a run that has that.

Each axis of a weight is cut into channels of one unit for each coordinate, and some spare units.
Entries that a permutation of the coordinates would exchange form an orbit, and share one value.
A step on one batch then equals a step on that batch under every permutation of the
coordinates. The model stays an ordinary dense one: only its values are special.
"""

from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from loopfold.icl.learner import Learner
from loopfold.nn.attention.softmax import DenseAttention
from loopfold.training.distributed.shards import assign, whole

# These units hold values that are no coordinate of x, such as y.
SPARE_IN_STREAM, SPARE_IN_HEAD = 8, 2


class _Axis(NamedTuple):
    channel: Tensor  # of each unit; a spare unit is a channel of its own
    coordinate: Tensor  # -1 for a spare unit

    @classmethod
    def of(cls, size: int, dims: int, spare: int, copies: int = 1) -> "_Axis":
        unit = torch.arange(size)
        tied = unit < (size - spare) // dims * dims
        channel = torch.where(tied, unit // dims, size + unit)
        channels = torch.cat([channel + 2 * size * copy for copy in range(copies)])
        coordinate = torch.where(tied, unit % dims, -1)
        return cls(channels.unique(return_inverse=True)[1], coordinate.repeat(copies))


class Symmetry:
    """Ties a model's weights. Tying each gradient then preserves the ties."""

    def __init__(self, model: Learner) -> None:
        self.model = model
        # Each entry's orbit, and the orbits' sizes. By name, since sharding replaces parameters.
        self.orbits: dict[str, tuple[Tensor, Tensor]] = {}
        for name, weight in model.named_parameters():
            rows, columns = _axes(model, name, weight)
            across = columns.coordinate >= 0
            same = across & (rows.coordinate[:, None] == columns.coordinate)
            keys = 2 * (rows.channel[:, None] * len(across) + columns.channel) + same
            _, orbit, sizes = keys.flatten().unique(return_inverse=True, return_counts=True)
            self.orbits[name] = orbit, sizes
        self.restore()

    def tie_gradients(self) -> None:
        for name, weight in self.model.named_parameters():
            if weight.grad is not None:
                assign(weight.grad, self._mean(name, weight.grad))

    @torch.no_grad()
    def restore(self) -> None:
        """Ties the weights again, since rounding in the optimiser lets them drift apart."""
        for name, weight in self.model.named_parameters():
            assign(weight, self._mean(name, weight))

    def _mean(self, name: str, values: Tensor) -> Tensor:
        """Replaces each entry by the mean of its orbit."""
        orbit, sizes = (part.to(values.device) for part in self.orbits[name])
        self.orbits[name] = orbit, sizes  # so that they move to the device only once
        values = whole(values)
        sums = values.new_zeros(len(sizes)).index_add_(0, orbit, values.flatten())
        return (sums / sizes).index_select(0, orbit).view(values.shape)


def _axes(model: Learner, name: str, weight: Tensor) -> tuple[_Axis, _Axis]:
    """Returns the weight's output and input axes. A vector counts as a matrix with one input."""
    axis, width = partial(_Axis.of, dims=model.prompt.dims), model.config.width
    stream, plain = axis(width, spare=SPARE_IN_STREAM), axis(1, spare=1)
    path = name.split(".")[:-1]
    if path == ["input"]:
        axes = stream, axis(model.prompt.inputs, spare=2)  # y, and the mark of an example
    elif path == ["head"]:
        axes = axis(len(weight), spare=len(weight)), stream
    elif path[-2] in ("attention", "feed_forward"):
        writes = path[-1] in ("output", "down")
        size = weight.shape[-1 if writes else 0]
        inner = axis(size, spare=SPARE_IN_STREAM)
        if path[-2] == "attention":
            head = cast(DenseAttention, model.get_submodule(".".join(path[:-1]))).size
            inner = axis(head, spare=SPARE_IN_HEAD, copies=size // head)
        axes = (stream, inner) if writes else (inner, stream)
    else:  # a norm, or a map of several streams side by side
        axes = stream, axis(width, spare=SPARE_IN_STREAM, copies=weight.shape[-1] // width)
    return axes[0], axes[1] if weight.ndim == 2 else plain
