"""Folds, which pool a sequence to a coarser stride by a ratio r, and unpool it again.

In a causal model, coarse state j pools the fine states jr−r+1 … jr, and is unpooled to jr … jr+r−1.
Both directions need a few states from before the call. They take those as `held`, which is None at
the start of a text, and return what the next call will need.

An encoder has Funnel-Transformer's folds, in which state j pools and is unpooled to the same
window. That is jr−r+1 … jr with a separate CLS, and otherwise jr … jr+r−1. No Python branch in them
depends on a length, so that they can be exported.

A user's part sees only the windows, so these classes keep it causal and do its caching.
"""

from collections.abc import Mapping
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.attention import Heads
from loopfold.config.encoder import EncoderConfig
from loopfold.config.model import ModelConfig
from loopfold.config.parts import FoldPart
from loopfold.config.schedule import Pool, Step, Unpool
from loopfold.config.stage import Pooling
from loopfold.kernels.dense import linear
from loopfold.kernels.operators import is_exporting, short_sum
from loopfold.nn.extras import Extras, checked_pair
from loopfold.nn.layers import InitScales, Linear
from loopfold.nn.sequence import EncoderSequenceInfo, SequenceInfo, take

LEAST_ATTENTION = 1e-9  # so that a window which gets none pools to its mean


def _after(held: Tensor | None, x: Tensor, n: int, info: SequenceInfo) -> tuple[Tensor, Tensor]:
    """Returns x with the n earlier states in front, and its last n real ones for the next call."""
    joined = F.pad(x, (0, 0, n, 0)) if held is None else torch.cat([held, x], dim=1)
    if info.unpadded:
        return joined, joined[:, -n:]
    return joined, take(joined, info.count[:, None] + torch.arange(n, device=x.device))


def build_fold(config: ModelConfig, step: Step, scales: InitScales) -> "Fold":
    """Returns the fold that leads into the stage of this step."""
    assert isinstance(step, Pool | Unpool)
    stage, encoder, width = config.stages[step.stage], config.encoder, config.width
    sizes = width, step.ratio, stage.pool if isinstance(stage.pool, str) else "mean"
    fold: Fold
    if isinstance(step, Unpool):
        fold = EncoderUnpool(*sizes, encoder) if encoder else CausalUnpool(*sizes)
    elif encoder and stage.pool == "attention":
        fold = AttentionPool(width, step.ratio, encoder, *cast(Heads, stage.attention).shape)
    else:
        fold = EncoderPool(*sizes, encoder) if encoder else CausalPool(*sizes)
    if isinstance(stage.pool, FoldPart):
        fold.kind, fold.part = stage.pool.kind, stage.pool.build(width, scales, step.ratio)
    return fold


class Fold(nn.Module):
    """The base of pools and unpools. A linear one has a `weight`, and a user's a `part`."""

    def __init__(self, ratio: int, kind: str) -> None:
        super().__init__()
        self.ratio, self.kind = ratio, kind
        self.weight: Tensor | None = None
        self.part: nn.Module | None = None

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}, kind={self.kind!r}"

    def _by_part(self, shape: tuple[int, ...], extras: Extras | None, *inputs: Tensor) -> Tensor:
        assert self.part and extras
        x, found = checked_pair(self.part(*inputs), shape, self.kind)
        extras.add(found)
        return x.to(inputs[0].dtype)


class Pooler(Fold):
    """The base of the pools."""

    def __init__(self, width: int, ratio: int, kind: Pooling) -> None:
        super().__init__(ratio, kind)
        if kind == "linear":  # starts as the mean
            self.weight = nn.Parameter(torch.eye(width).repeat(1, ratio) / ratio)

    def _pooled_by_part(self, windows: Tensor, real: Tensor, extras: Extras | None) -> Tensor:
        """Pools [batch, windows, ratio, width]. A window of padding keeps one member, of zeros."""
        real = real.expand(windows.shape[:3])
        windows, shape = windows.where(real[..., None], 0), (*real.shape[:2], windows.shape[3])
        return self._by_part(shape, extras, windows, real | ~real.any(2, keepdim=True))


class CausalPool(Pooler):
    """Pools each window that ends at a multiple of the ratio, so that no state sees ahead."""

    def forward(
        self,
        x: Tensor,
        fine: SequenceInfo,
        coarse: SequenceInfo,
        held: Tensor | None,
        extras: Extras | None = None,
    ) -> tuple[Tensor, Tensor]:
        r = self.ratio
        joined, held = _after(held, x, r - 1, fine)
        if coarse.size == 0:
            return x[:, :0], held
        first = coarse.index * r - fine.start[:, None]  # of each window, in `joined`
        members = first[..., None] + torch.arange(r, device=x.device)
        windows = take(joined, members.flatten(1)).unflatten(1, (coarse.size, r))
        if self.part:
            places = (members - (r - 1) + fine.start[:, None, None]) * fine.stride
            begins = 0 if coarse.begins is None else coarse.begins[..., None]
            return self._pooled_by_part(windows, places >= begins, extras), held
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


class Unpooler(Fold):
    """The base of the unpools."""

    def __init__(self, width: int, ratio: int, kind: Pooling) -> None:
        super().__init__(ratio, kind)
        if kind == "linear":  # a map for each place in the window; starts as plain repetition
            self.weight = nn.Parameter(torch.eye(width).repeat(ratio, 1))

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}"

    @property
    def repeats(self) -> bool:
        """Whether all places of a window get the same state."""
        return self.weight is None and self.part is None

    def _served(self, x: Tensor, extras: Extras | None) -> Tensor:
        """Returns the states for each window's places side by side, or x if it `repeats`."""
        if self.part and x.shape[1]:
            return self._by_part((*x.shape[:2], self.ratio, x.shape[2]), extras, x).flatten(2)
        if self.part:
            return x.repeat(1, 1, self.ratio)
        return x if self.weight is None else linear(x, self.weight).to(x.dtype)


class CausalUnpool(Unpooler):
    """Gives each fine state the latest coarse state that has read no later token."""

    def forward(
        self,
        x: Tensor,
        coarse: SequenceInfo,
        fine: SequenceInfo,
        held: Tensor | None,
        extras: Extras | None = None,
    ) -> tuple[Tensor, Tensor]:
        r = self.ratio
        batch, _, width = x.shape
        if held is not None and coarse.size == 0 and self.repeats:
            return held.expand(batch, fine.size, width), held
        joined, held = _after(held, self._served(x, extras), 1, coarse)
        index = fine.index - (coarse.start[:, None] - 1) * r  # from the held state's window
        y = take(joined.view(batch, -1, width), index // r if self.repeats else index)
        if fine.begins is not None:  # a window's state may be of the document before
            y = y.masked_fill((fine.index // r * coarse.stride < fine.begins)[..., None], 0)
        return y, held


def at_each_stride(config: ModelConfig, tokens: SequenceInfo) -> Mapping[int, SequenceInfo]:
    """Describes the states at each stride of the layout, given the description of the tokens."""
    if not (encoder := config.encoder):
        strides = {shape.stride for shape in config.shapes} - {1}
        return {stride: tokens.coarser(stride) for stride in strides} | {1: tokens}
    assert isinstance(tokens, EncoderSequenceInfo)
    info, infos = tokens, {1: tokens}
    for shape in config.shapes:
        if shape.stride not in infos:
            fine = info if shape.stride > info.stride else infos[1]
            infos[shape.stride] = _coarser(fine, shape.stride // fine.stride, encoder)
        info = infos[shape.stride]
    return infos


def _windows(fine: EncoderSequenceInfo, r: int, encoder: EncoderConfig) -> tuple[Tensor, Tensor]:
    """Returns each window's fine indices [coarse states, r], and a mask of those it pools."""
    kept, lead = fine.size, r - 1 if fine.separate_cls else 0
    if encoder.truncate:  # never down to CLS alone
        kept = torch.sym_max(kept - (r - 1), torch.sym_min(kept, 2))
    device = fine.mask.device
    windows = torch.arange((kept + lead + r - 1) // r, device=device)
    members = r * windows[:, None] + torch.arange(r, device=device) - lead
    slots = members.clamp(0, fine.size - 1)
    if encoder.reads_padding:
        return slots, (members >= 0) & (members < kept)
    counted = (members == slots) & fine.mask[:, slots]
    if encoder.truncate:  # each row at its own end, wherever the batch ends
        count = fine.count[:, None, None]
        counted = counted & (members < (count - (r - 1)).maximum(count.clamp_max(2)))
    return slots, counted


def _coarser(fine: EncoderSequenceInfo, r: int, encoder: EncoderConfig) -> EncoderSequenceInfo:
    members, counted = _windows(fine, r, encoder)
    mask = (fine.mask[:, members] & counted).any(2)
    return EncoderSequenceInfo(
        start=fine.start,
        count=mask.sum(1),
        size=members.shape[0],
        stride=fine.stride * r,
        mask=mask,
        readable=(fine.readable[:, members] & counted).any(2),
        types=None if fine.types is None else fine.types[:, members[:, 0]],
        separate_cls=fine.separate_cls,
    )


class EncoderPool(Pooler):
    """Pools each window of an encoder's states by their mean, their maximum or a linear map."""

    def __init__(self, width: int, ratio: int, kind: Pooling, encoder: EncoderConfig) -> None:
        super().__init__(width, ratio, kind)
        self.encoder = encoder

    def forward(
        self,
        x: Tensor,
        fine: EncoderSequenceInfo,
        coarse: EncoderSequenceInfo,
        held: None,
        extras: Extras | None = None,
    ) -> tuple[Tensor, None]:
        windows, counted = self._grouped(x, fine)
        if self.part:
            return self._pooled_by_part(windows, counted[..., 0], extras), None
        if self.kind == "max":
            return windows.where(counted, -torch.inf).amax(2).where(counted.any(-2), 0), None
        windows = windows.where(counted, 0)
        if self.weight is None:
            sums = short_sum(windows, 2)
        else:
            sums = self.ratio * linear(windows.flatten(2), self.weight).to(x.dtype)
        return sums / counted.sum(-2).clamp_min(1), None

    def _grouped(self, x: Tensor, fine: EncoderSequenceInfo) -> tuple[Tensor, Tensor]:
        """Returns x as [batch, coarse states, r, width], and a mask of the members that count."""
        members, counted = _windows(fine, self.ratio, self.encoder)
        windows = x.index_select(1, members.flatten()).unflatten(1, (-1, self.ratio))
        return windows, counted[..., None]


class AttentionPool(EncoderPool):
    """Weights a window's members by the attention that the first state pays them."""

    def __init__(
        self, width: int, ratio: int, encoder: EncoderConfig, heads: int, size: int
    ) -> None:
        super().__init__(width, ratio, "attention", encoder)
        self.heads, self.size = heads, size
        self.query = Linear(width, heads * size, bias=True)
        self.key = Linear(width, heads * size)  # a bias would add the same to every score

    def forward(
        self,
        x: Tensor,
        fine: EncoderSequenceInfo,
        coarse: EncoderSequenceInfo,
        held: None,
        extras: Extras | None = None,
    ) -> tuple[Tensor, None]:
        by_head = self.heads, self.size
        query = self.query(x[:, 0]).unflatten(1, by_head) * self.size**-0.5
        # The query is multiplied by the keys' matrix, so that no other state is projected.
        key = self.key.weight.unflatten(0, by_head)
        if is_exporting():  # one product for each row, so that its bits depend on no other row
            query = (query[:, :, None] @ key)[:, :, 0]
        else:
            query = (query.transpose(0, 1) @ key).transpose(0, 1)
        scores = (query @ x.mT).to(torch.promote_types(x.dtype, torch.float32))
        scores = scores.where(fine.mask[:, None], torch.finfo(scores.dtype).min)
        # In units of LEAST_ATTENTION, since the ONNX exporter takes so small a term for zero.
        paid = short_sum(scores.softmax(2), 1)[..., None] / (self.heads * LEAST_ATTENTION) + 1
        (windows, counted), (weights, _) = self._grouped(x, fine), self._grouped(paid, fine)
        weights = weights * counted
        weights = weights / short_sum(weights, 2)[:, :, None].clamp_min(1)
        return short_sum(windows.where(counted, 0) * weights, 2).to(x.dtype), None


class EncoderUnpool(Unpooler):
    """Gives each of an encoder's fine states the coarse state of its window."""

    def __init__(self, width: int, ratio: int, kind: Pooling, encoder: EncoderConfig) -> None:
        super().__init__(width, ratio, kind)
        self.encoder = encoder

    def forward(
        self,
        x: Tensor,
        coarse: EncoderSequenceInfo,
        fine: EncoderSequenceInfo,
        held: None,
        extras: Extras | None = None,
    ) -> tuple[Tensor, None]:
        r, width = self.ratio, x.shape[2]
        index = fine.index[0] + (r - 1 if fine.separate_cls else 0)
        # A state that truncation removed serves zeros.
        exists = index // r < (coarse.size if self.encoder.reads_padding else coarse.count[:, None])
        if self.repeats:
            index = index // r
        else:
            x = self._served(x, extras).reshape(x.shape[0], -1, width)
        served = x.index_select(1, index.clamp(0, x.shape[1] - 1))
        return served.where(exists[..., None], 0), None
