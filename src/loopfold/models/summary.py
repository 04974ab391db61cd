"""How an encoder's states become one vector for each text."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.encoder import EncoderConfig, Summary, SummaryLayer
from loopfold.kernels.operators import is_exporting
from loopfold.nn.feed_forward import ACTIVATIONS
from loopfold.nn.frame import take
from loopfold.nn.layers import Linear

_ACTIVATIONS = ACTIVATIONS | {"sigmoid": torch.sigmoid}


def summaries(
    hidden: Tensor, mask: Tensor, stride: int, settings: EncoderConfig, skipped: int
) -> Tensor:
    """The config's summaries side by side, of all but each row's first `skipped` tokens.

    A folded state counts for each of the tokens that it has pooled.
    """
    total = mask.sum(1, keepdim=True)
    if stride == 1:
        ends = mask.long().cumsum(1)
        starts = ends - mask.long()
    else:
        lead = stride - 1 if settings.separate_cls else 0
        ends = stride * torch.arange(1, hidden.shape[1] + 1, device=hidden.device) - lead
        starts, ends = ends - stride, ends.minimum(total)
    starts = starts.clamp_min(skipped)
    ends = ends.maximum(starts)
    kinds = settings.summary, *settings.more_summaries
    return torch.cat([_summary(kind, hidden, starts, ends, total) for kind in kinds], 1)


def _summary(kind: Summary, hidden: Tensor, starts: Tensor, ends: Tensor, total: Tensor) -> Tensor:
    """A state stands for the tokens from `starts` up to `ends`, of its row's `total`."""
    tokens = ends - starts
    if kind == "max":
        return hidden.where(tokens[..., None] != 0, torch.finfo(hidden.dtype).min).amax(1)
    if kind in ("first", "last"):
        before = tokens.cumsum(1) == 0 if kind == "first" else ends < total
        return take(hidden, before.sum(1, keepdim=True))[:, 0]
    if kind == "weighted":  # by shares, since the sum itself could overflow float16
        weights = (tokens * (starts + ends + 1)).to(
            torch.promote_types(hidden.dtype, torch.float32)
        )
        shares = weights / weights.sum(1, keepdim=True).clamp_min(1)
        return _weighted_sum(hidden, shares).to(hidden.dtype)
    sums, count = _weighted_sum(hidden, tokens), tokens.sum(1, keepdim=True).clamp_min(1)
    return sums / (count if kind == "mean" else count.to(sums).sqrt())


def _weighted_sum(hidden: Tensor, weights: Tensor) -> Tensor:
    if is_exporting():  # a product for each row, whose bits no other row moves
        return (weights[:, None].to(hidden.dtype) @ hidden)[:, 0]
    return (hidden * weights[..., None]).sum(1)


class SummaryMap(nn.Module):
    """One of the layers that follow the summary. Its weights have sentence-transformers' names."""

    def __init__(self, width: int, config: SummaryLayer) -> None:
        super().__init__()
        self.config, outputs = config, config.width or width
        self.linear = Linear(width, outputs, config.bias) if config.kind == "dense" else None
        self.norm = nn.LayerNorm(width) if config.kind == "norm" else None
        projects = config.residual and outputs != width
        self.residual = Linear(width, outputs) if projects else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        if self.linear is None:
            return F.normalize(x, dim=-1) if self.norm is None else self.norm(x)
        y = self.linear(x)
        y = _ACTIVATIONS[self.config.activation](y) if self.config.activation else y
        return y + self.residual(x) if self.config.residual else y
