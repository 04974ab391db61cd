"""Funnel's folds. With CLS apart, coarse state j reads and serves fine states jr−r+1 … jr.

Otherwise it has jr … jr+r−1. No Python branch depends on a length, so that they export.
"""

import torch
from torch import Tensor

from loopfold.config.encoder import EncoderConfig
from loopfold.config.model import ModelConfig
from loopfold.config.stage import Pooling
from loopfold.kernels.dense import linear
from loopfold.kernels.exported import short_sum
from loopfold.kernels.operators import is_exporting
from loopfold.nn.fold import Pooler, Unpooler
from loopfold.nn.frame import EncoderFrame, Frame
from loopfold.nn.layers import Linear

LEAST_ATTENTION = 1e-9  # so that a window which gets none pools to its mean


def encoder_frames(
    config: ModelConfig,
    tokens: Frame,
    mask: Tensor | None,
    types: Tensor | None,
    readable: Tensor | None,
) -> dict[int, EncoderFrame]:
    """The frame at each stride of the layout."""
    rule, mask = config.encoder, tokens.real if mask is None else mask
    assert rule
    frame = EncoderFrame(
        start=tokens.start,
        count=tokens.count,
        size=tokens.size,
        mask=mask,
        readable=mask if readable is None else readable,
        types=types,
        apart=rule.separate_cls,
    )
    frames = {1: frame}
    for shape in config.shapes:
        if shape.stride not in frames:
            fine = frame if shape.stride > frame.stride else frames[1]
            frames[shape.stride] = _coarser(fine, shape.stride // fine.stride, rule)
        frame = frames[shape.stride]
    return frames


def _windows(fine: EncoderFrame, r: int, rule: EncoderConfig) -> tuple[Tensor, Tensor]:
    """[coarse states, r]: the fine slots in each window, and in each row which are pooled."""
    kept, lead = fine.size, r - 1 if fine.apart else 0
    if rule.truncate:  # never down to CLS alone
        kept = torch.sym_max(kept - (r - 1), torch.sym_min(kept, 2))
    device = fine.mask.device
    windows = torch.arange((kept + lead + r - 1) // r, device=device)
    members = r * windows[:, None] + torch.arange(r, device=device) - lead
    slots = members.clamp(0, fine.size - 1)
    if rule.reads_padding:
        return slots, (members >= 0) & (members < kept)
    counted = (members == slots) & fine.mask[:, slots]
    if rule.truncate:  # each row at its own end, wherever the batch ends
        count = fine.count[:, None, None]
        counted = counted & (members < (count - (r - 1)).maximum(count.clamp_max(2)))
    return slots, counted


def _coarser(fine: EncoderFrame, r: int, rule: EncoderConfig) -> EncoderFrame:
    members, counted = _windows(fine, r, rule)
    mask = (fine.mask[:, members] & counted).any(2)
    return EncoderFrame(
        start=fine.start,
        count=mask.sum(1),
        size=members.shape[0],
        stride=fine.stride * r,
        mask=mask,
        readable=(fine.readable[:, members] & counted).any(2),
        types=None if fine.types is None else fine.types[:, members[:, 0]],
        apart=fine.apart,
    )


class EncoderPool(Pooler):
    def __init__(self, width: int, ratio: int, kind: Pooling, rule: EncoderConfig) -> None:
        super().__init__(width, ratio, kind)
        self.rule = rule

    def forward(
        self, x: Tensor, fine: EncoderFrame, coarse: EncoderFrame, held: None
    ) -> tuple[Tensor, None]:
        windows, counted = self._grouped(x, fine)
        if self.kind == "max":
            return windows.where(counted, -torch.inf).amax(2).where(counted.any(-2), 0), None
        windows = windows.where(counted, 0)
        if self.weight is None:
            sums = short_sum(windows, 2)
        else:
            sums = self.ratio * linear(windows.flatten(2), self.weight).to(x.dtype)
        return sums / counted.sum(-2).clamp_min(1), None

    def _grouped(self, x: Tensor, fine: EncoderFrame) -> tuple[Tensor, Tensor]:
        """x as [batch, coarse states, r, width], and which members count."""
        members, counted = _windows(fine, self.ratio, self.rule)
        windows = x.index_select(1, members.flatten()).unflatten(1, (-1, self.ratio))
        return windows, counted[..., None]


class AttentionPool(EncoderPool):
    """Weights a window's members by the attention that the first state pays them."""

    def __init__(self, width: int, ratio: int, rule: EncoderConfig, heads: int, size: int) -> None:
        super().__init__(width, ratio, "attention", rule)
        self.heads, self.size = heads, size
        self.query = Linear(width, heads * size, bias=True)
        self.key = Linear(width, heads * size)  # a bias would add the same to every score

    def forward(
        self, x: Tensor, fine: EncoderFrame, coarse: EncoderFrame, held: None
    ) -> tuple[Tensor, None]:
        by_head = self.heads, self.size
        query = self.query(x[:, 0]).unflatten(1, by_head) * self.size**-0.5
        # Carried back through the key map, so that no other state is projected.
        key = self.key.weight.unflatten(0, by_head)
        if is_exporting():  # a product for each row, whose bits no other row moves
            query = (query[:, :, None] @ key)[:, :, 0]
        else:
            query = (query.transpose(0, 1) @ key).transpose(0, 1)
        scores = (query @ x.mT).to(torch.promote_types(x.dtype, torch.float32))
        scores = scores.where(fine.mask[:, None], torch.finfo(scores.dtype).min)
        # In units of the least, since the ONNX exporter takes so small a term for zero.
        paid = short_sum(scores.softmax(2), 1)[..., None] / (self.heads * LEAST_ATTENTION) + 1
        (windows, counted), (weights, _) = self._grouped(x, fine), self._grouped(paid, fine)
        weights = weights * counted
        weights = weights / short_sum(weights, 2)[:, :, None].clamp_min(1)
        return short_sum(windows.where(counted, 0) * weights, 2).to(x.dtype), None


class EncoderUnpool(Unpooler):
    def __init__(self, width: int, ratio: int, kind: Pooling, rule: EncoderConfig) -> None:
        super().__init__(width, ratio, kind)
        self.rule = rule

    def forward(
        self, x: Tensor, coarse: EncoderFrame, fine: EncoderFrame, held: None
    ) -> tuple[Tensor, None]:
        r, width = self.ratio, x.shape[2]
        index = fine.index[0] + (r - 1 if fine.apart else 0)
        # A state that truncation removed serves zeros.
        exists = index // r < (coarse.size if self.rule.reads_padding else coarse.count[:, None])
        if self.weight is None:
            index = index // r
        else:
            x = linear(x, self.weight).to(x.dtype).view(x.shape[0], -1, width)
        served = x.index_select(1, index.clamp(0, x.shape[1] - 1))
        return served.where(exists[..., None], 0), None
