"""The encoder, its heads, and the pooling of its states into one vector for each text."""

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


class EncoderOutput(NamedTuple):
    """The result of `Encoder.forward`."""

    hidden: Tensor  # [batch, sequence, width]; a head for whole texts computes only the first state
    pooled: Tensor  # [batch, width]
    logits: Tensor | None  # [batch, outputs] or [batch, sequence, outputs]; None without a head
    aux_loss: Tensor  # the balancing loss, weighted; zero without experts and in eval mode

    @property
    def start_logits(self) -> Tensor | None:
        return None if self.logits is None else self.logits[..., 0]

    @property
    def end_logits(self) -> Tensor | None:
        return None if self.logits is None else self.logits[..., 1]


class Encoder(Model):
    """A bidirectional model such as BERT, in which every token sees every other.

    It is built from a `ModelConfig` with a `vocab_size`. The config's `encoder`, an
    `EncoderConfig`, says which head it has, if any, and how its states are pooled.
    """

    kind = "encoder"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        require(config.vocab_size, "an Encoder's config needs a vocab_size, not a prompt")
        self.config = config = replace(config, encoder=config.encoder or EncoderConfig())
        self.input = TokenInput(config)
        self.trunk = Trunk(config)
        self.head = _Head(config, self.encoder_config.head) if self.encoder_config.head else None
        widths, layers = (
            self.encoder_config.summary_widths(config.width),
            self.encoder_config.summary_layers,
        )
        self.summary_layers = nn.Sequential(*map(SummaryMap, widths, layers))
        if config.init == "bert":
            init_like_bert(self)

    @property
    def encoder_config(self) -> EncoderConfig:
        """The part of the config that only an encoder has."""
        assert self.config.encoder
        return self.config.encoder

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        loops: Loops = None,
        *,
        trace: Trace | None = None,
    ) -> EncoderOutput:
        """Returns the `hidden` states, a `pooled` vector for each row, and the head's `logits`.

        Args:
            input_ids: [batch, sequence]. For multiple choice, it and the next two arguments may
                be [batch, choices, sequence].
            attention_mask: 1 for real tokens and 0 for padding.
            token_type_ids: the segment of each token, if a row is a pair of texts.
            loops: one count, or one for each looped stage. The default is the layout's.
            trace: collects the states after each visit and each pass.
        """
        given = input_ids, attention_mask, token_type_ids
        chooses = self.encoder_config.head and self.encoder_config.head.task == "choose"
        if chooses and isinstance(input_ids, Tensor) and input_ids.ndim == 3:
            rows = (None if tensor is None else tensor.flatten(0, 1) for tensor in given)
            flat = self(*rows, loops, trace=trace)
            return flat._replace(logits=flat.logits.view(input_ids.shape[:2]))
        out = self.encode(*given, loops, trace=trace)
        if self.head is None:
            return out
        states = out.hidden if self.head.config.per_token else out.pooled
        return out._replace(logits=self.logits(states))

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
        """Runs the model without its head.

        Only the `readable` tokens serve as keys. The first `prefix_tokens` are left out of
        `pooled`, and the default for that count is the config's.
        """
        mask = checked_mask(ids, mask)
        require(
            types is None or (types.shape == ids.shape and not types.is_floating_point()),
            "token_type_ids must be integers in the shape of input_ids",
        )
        x = self.input(ids, None if self.encoder_config.reads_padding else mask, None, types)
        info = encoder_info(x, mask, self.encoder_config, types, readable)
        hidden, aux_loss = self.trunk(x, mask, loops=loops, trace=trace, info=info)
        if mask is None and not self.encoder_config.summarises_first_only:
            mask = torch.ones_like(ids, dtype=torch.bool)
        skipped = self.encoder_config.prefix_tokens if prefix_tokens is None else prefix_tokens
        return EncoderOutput(hidden, self._summarise(hidden, mask, skipped), None, aux_loss)

    def logits(self, states: Tensor) -> Tensor:
        """Applies the head to states [..., width]."""
        assert self.head is not None
        return self.head(states, self.input.embedding.weight)

    def _summarise(self, hidden: Tensor, mask: Tensor | None, skipped: int) -> Tensor:
        encoder = self.encoder_config
        if not encoder.summarises_first_only:
            assert mask is not None
            pooled = _summaries(hidden, mask, self.config.shapes[-1].stride, encoder, skipped)
        elif mask is None or encoder.reads_padding or not self.trunk.gives_every_token:
            pooled = hidden[:, 0]
        else:  # after any padding on the left
            pooled = take(hidden, (mask.long().cumsum(1) == 0).sum(1, keepdim=True))[:, 0]
        pooled = self.summary_layers(pooled)
        pooled = F.normalize(pooled, dim=-1) if encoder.unit_summary else pooled
        return pooled[:, : encoder.summary_width] if encoder.summary_width else pooled


class _Head(nn.Module):
    """An optional hidden layer and a linear map, which for masked tokens is the embedding's."""

    def __init__(self, model: ModelConfig, config: Head) -> None:
        super().__init__()
        self.config, tied = config, config.task == "masked"
        width = model.embed_width if tied else model.width
        outputs = config.outputs(model.vocab_size)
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


def _summaries(
    hidden: Tensor, mask: Tensor, stride: int, encoder: EncoderConfig, skipped: int
) -> Tensor:
    """Returns the config's summaries side by side, without each row's first `skipped` tokens.

    A folded state counts for each of the tokens that it has pooled.
    """
    total = mask.sum(1, keepdim=True)
    if stride == 1:
        ends = mask.long().cumsum(1)
        starts = ends - mask.long()
    else:
        lead = stride - 1 if encoder.separate_cls else 0
        ends = stride * torch.arange(1, hidden.shape[1] + 1, device=hidden.device) - lead
        starts, ends = ends - stride, ends.minimum(total)
    starts = starts.clamp_min(skipped)
    ends = ends.maximum(starts)
    kinds = encoder.summary, *encoder.more_summaries
    return torch.cat([_summary(kind, hidden, starts, ends, total) for kind in kinds], 1)


def _summary(kind: Summary, hidden: Tensor, starts: Tensor, ends: Tensor, total: Tensor) -> Tensor:
    """Pools each row. A state stands for the tokens from `starts` to `ends`, out of `total`."""
    tokens = ends - starts
    if kind == "max":
        return hidden.where(tokens[..., None] != 0, torch.finfo(hidden.dtype).min).amax(1)
    if kind in ("first", "last"):
        before = tokens.cumsum(1) == 0 if kind == "first" else ends < total
        return take(hidden, before.sum(1, keepdim=True))[:, 0]
    if kind == "weighted":  # by shares, since the sum itself could overflow float16
        precise = torch.promote_types(hidden.dtype, torch.float32)
        weights = (tokens * (starts + ends + 1)).to(precise)
        shares = weights / weights.sum(1, keepdim=True).clamp_min(1)
        return _weighted_sum(hidden, shares).to(hidden.dtype)
    sums, count = _weighted_sum(hidden, tokens), tokens.sum(1, keepdim=True).clamp_min(1)
    return sums / (count if kind == "mean" else count.to(sums).sqrt())


def _weighted_sum(hidden: Tensor, weights: Tensor) -> Tensor:
    if is_exporting():  # one product for each row, so that its bits depend on no other row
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
