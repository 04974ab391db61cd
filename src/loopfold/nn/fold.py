"""Causal folds. Coarse state j reads fine states jr−r+1 … jr, and serves jr … jr+r−1.

Both directions need a few states from before the call. They take those as `held`, or None at the
start of a text, and return what the next call will need.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.stage import Pooling
from loopfold.kernels.dense import linear
from loopfold.nn.frame import Frame, take


def _after(held: Tensor | None, x: Tensor, n: int, frame: Frame) -> tuple[Tensor, Tensor]:
    """x with the n states before it in front, and the last n real states for the next call."""
    joined = F.pad(x, (0, 0, n, 0)) if held is None else torch.cat([held, x], dim=1)
    if frame.unpadded:
        return joined, joined[:, -n:]
    return joined, take(joined, frame.count[:, None] + torch.arange(n, device=x.device))


class Pooler(nn.Module):
    def __init__(self, width: int, ratio: int, kind: Pooling) -> None:
        super().__init__()
        self.ratio, self.kind = ratio, kind
        self.weight = None
        if kind == "linear":  # starts as the mean
            self.weight = nn.Parameter(torch.eye(width).repeat(1, ratio) / ratio)


class CausalPool(Pooler):
    def forward(
        self, x: Tensor, fine: Frame, coarse: Frame, held: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        r = self.ratio
        joined, held = _after(held, x, r - 1, fine)
        if coarse.size == 0:
            return x[:, :0], held
        first = coarse.index * r - fine.start[:, None]  # of each window, in `joined`
        members = first[..., None] + torch.arange(r, device=x.device)
        windows = take(joined, members.flatten(1)).unflatten(1, (coarse.size, r))
        if coarse.begins is not None:
            places = (members - (r - 1)) * fine.stride
            return self._of_some(windows, places >= coarse.begins[..., None]).to(x.dtype), held
        if self.kind == "max":  # the very first window has only its last member
            at_start = coarse.index[..., None] == 0
            return torch.where(at_start, windows[:, :, -1], windows.amax(2)), held
        pooled = windows.mean(2) if self.weight is None else linear(windows.flatten(2), self.weight)
        # The very first window has one member, and zeros for the rest.
        return torch.where(coarse.index[..., None] == 0, pooled * r, pooled).to(x.dtype), held

    def _of_some(self, windows: Tensor, own: Tensor) -> Tensor:
        """Pools only the members that are marked in `own` [batch, sequence, ratio]."""
        if self.kind == "max":
            return windows.masked_fill(~own[..., None], -torch.inf).amax(2)
        windows = windows * own[..., None] * self.ratio / own.sum(2)[..., None, None]
        return windows.mean(2) if self.weight is None else linear(windows.flatten(2), self.weight)


class Unpooler(nn.Module):
    def __init__(self, width: int, ratio: int, kind: Pooling) -> None:
        super().__init__()
        self.ratio = ratio
        self.weight = None
        if kind == "linear":  # a map for each place in the window; starts as plain repetition
            self.weight = nn.Parameter(torch.eye(width).repeat(ratio, 1))


class CausalUnpool(Unpooler):
    def forward(
        self, x: Tensor, coarse: Frame, fine: Frame, held: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        r = self.ratio
        batch, _, width = x.shape
        if held is not None and coarse.size == 0 and self.weight is None:
            return held.expand(batch, fine.size, width), held
        served = x[:, :, None] if self.weight is None else linear(x, self.weight).to(x.dtype)
        joined, held = _after(held, served.flatten(2), 1, coarse)
        index = fine.index - (coarse.start[:, None] - 1) * r  # from the held state's window
        if self.weight is None:
            y = take(joined, index // r)
        else:
            y = take(joined.view(batch, -1, width), index)
        if fine.begins is not None:  # a window's state may be of the document before
            y = y.masked_fill((fine.index // r * coarse.stride < fine.begins)[..., None], 0)
        return y, held
