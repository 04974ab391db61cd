"""The encoder: every token sees every other. Its config says which head it has, if any.

How an encoder's states become one vector for each text.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.encoder import EncoderConfig, Head, Summary, SummaryLayer
from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Loops
from loopfold.errors import require
from loopfold.kernels.dense import linear
from loopfold.kernels.operators import is_exporting
from loopfold.models.base import Model
from loopfold.models.inputs import TokenInput, checked_mask
from loopfold.nn.layers import ACTIVATIONS, Linear, init_like_bert
from loopfold.nn.sequence import encoder_info, take
from loopfold.nn.stage import Trace
from loopfold.nn.trunk import Trunk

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


class EncoderOutput(NamedTuple):
    hidden: Tensor  # [batch, sequence, width]; a head for whole texts computes only the first state
    pooled: Tensor  # [batch, width]
    logits: Tensor | None  # None without a head
    aux_loss: Tensor

    @property
    def start_logits(self) -> Tensor | None:
        return None if self.logits is None else self.logits[..., 0]

    @property
    def end_logits(self) -> Tensor | None:
        return None if self.logits is None else self.logits[..., 1]


class Encoder(Model):
    kind = "encoder"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        require(config.vocab_size, "an Encoder's config needs a vocab_size, not a prompt")
        self.settings = config.encoder or EncoderConfig()
        self.config = config = replace(config, encoder=self.settings)
        self.input = TokenInput(config)
        self.trunk = Trunk(config)
        self.head = _Head(config, self.settings.head) if self.settings.head else None
        widths, layers = self.settings.summary_widths(config.width), self.settings.summary_layers
        self.summary_layers = nn.Sequential(*map(SummaryMap, widths, layers))
        if config.init == "bert":
            init_like_bert(self)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        loops: Loops = None,
        *,
        trace: Trace | None = None,
    ) -> EncoderOutput:
        """For multiple choice the inputs may be [batch, choices, tokens]."""
        given = input_ids, attention_mask, token_type_ids
        chooses = self.settings.head and self.settings.head.task == "choose"
        if chooses and isinstance(input_ids, Tensor) and input_ids.ndim == 3:
            flat = self(
                *(None if t is None else t.flatten(0, 1) for t in given), loops, trace=trace
            )
            return flat._replace(logits=flat.logits.view(input_ids.shape[:2]))
        out = self.encode(*given, loops, trace=trace)
        if self.head is None:
            return out
        return out._replace(
            logits=self.logits(out.hidden if self.head.config.per_token else out.pooled)
        )

    def encode(
        self,
        ids: Tensor,
        mask: Tensor | None = None,
        types: Tensor | None = None,
        loops: Loops = None,
        *,
        readable: Tensor | None = None,
        trace: Trace | None = None,
        prefix_tokens: int | None = None,
    ) -> EncoderOutput:
        """The forward pass without the head. `prefix_tokens` overrules the config's."""
        mask = checked_mask(ids, mask)
        require(
            types is None or (types.shape == ids.shape and not types.is_floating_point()),
            "token_type_ids must be integers in the shape of input_ids",
        )
        x = self.input(ids, None if self.settings.reads_padding else mask, None, types)
        info = encoder_info(x, mask, self.settings, types, readable)
        hidden, aux_loss = self.trunk(x, mask, loops=loops, trace=trace, info=info)
        if mask is None and not self.settings.summarises_first_only:
            mask = torch.ones_like(ids, dtype=torch.bool)
        skipped = self.settings.prefix_tokens if prefix_tokens is None else prefix_tokens
        return EncoderOutput(hidden, self._summarise(hidden, mask, skipped), None, aux_loss)

    def logits(self, states: Tensor) -> Tensor:
        """The head's logits for any states."""
        assert self.head is not None
        return self.head(states, self.input.embedding.weight)

    def _summarise(self, hidden: Tensor, mask: Tensor | None, skipped: int) -> Tensor:
        settings = self.settings
        if not settings.summarises_first_only:
            assert mask is not None
            pooled = summaries(hidden, mask, self.config.shapes[-1].stride, settings, skipped)
        elif mask is None or settings.reads_padding or not self.trunk.gives_every_token:
            pooled = hidden[:, 0]
        else:  # after any padding on the left
            pooled = take(hidden, (mask.long().cumsum(1) == 0).sum(1, keepdim=True))[:, 0]
        pooled = self.summary_layers(pooled)
        pooled = F.normalize(pooled, dim=-1) if settings.unit_summary else pooled
        return pooled[:, : settings.summary_width] if settings.summary_width else pooled


class _Head(nn.Module):
    """An optional hidden layer, then a linear map. For masked tokens that is the embeddings'."""

    def __init__(self, model: ModelConfig, config: Head) -> None:
        super().__init__()
        self.config, tied = config, config.task == "masked"
        width, outputs = (
            model.embed_width if tied else model.width,
            config.outputs(model.vocab_size),
        )
        self.hidden = Linear(model.width, width, bias=True) if config.activation else None
        normed = config.activation and (tied or config.norm)
        self.norm = nn.LayerNorm(width, model.stages[0].norm.eps) if normed else nn.Identity()
        self.output = None if tied else Linear(width, outputs, scale=0.02 * width**0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, embeddings: Tensor) -> Tensor:
        config = self.config
        if self.hidden is not None and config.activation:
            x = self.norm(ACTIVATIONS[config.activation](self.hidden(x)))
        x = F.dropout(x, config.dropout, self.training)
        logits = linear(x, embeddings if self.output is None else self.output.weight, self.bias)
        if config.task == "regress":
            return config.mean + config.deviation * logits.to(self.bias.dtype)
        return logits[..., 0] if config.task == "replaced" else logits
