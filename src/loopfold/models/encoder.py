"""The encoder: every token sees every other. Its config says which head it has, if any."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.encoder import EncoderConfig, Head
from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Loops
from loopfold.errors import require
from loopfold.kernels.dense import linear
from loopfold.models.base import Model
from loopfold.models.inputs import TokenInput, checked_mask
from loopfold.models.summary import SummaryMap, summaries
from loopfold.nn.feed_forward import ACTIVATIONS
from loopfold.nn.frame import take
from loopfold.nn.layers import Linear, init_like_bert
from loopfold.nn.stage import Trace
from loopfold.nn.trunk import Trunk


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
        hidden, aux_loss = self.trunk(
            x, mask, loops=loops, trace=trace, types=types, readable=readable
        )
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
