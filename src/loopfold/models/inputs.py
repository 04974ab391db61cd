"""The input map for tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.encoder import EncoderConfig
from loopfold.config.model import ModelConfig
from loopfold.errors import LoopfoldError, require
from loopfold.nn.bigrams import BigramEmbedding
from loopfold.nn.cache import Cache
from loopfold.nn.layers import Linear, Positions, build_norm
from loopfold.nn.positions import DigitEmbedding
from loopfold.nn.sequence import take
from loopfold.nn.trunk import token_frame


class TokenInput(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, extras = config.embed_width, config.encoder or EncoderConfig()
        assert config.embed_scale is not None
        self.scale, self.dropout = config.embed_scale, extras.embed_dropout
        self.embedding = nn.Embedding(config.vocab_size, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.positions = Positions(config.context, width) if config.learned_positions else None
        digits = config.digit_positions
        self.digits = DigitEmbedding(digits, width) if digits else None
        rows = config.bigrams
        self.bigrams = BigramEmbedding(rows, width, config.document_openers) if rows else None
        self.types = Positions(extras.token_types, width) if extras.token_types else None
        self.counts_on = config.separate_documents  # its positions run through a whole window
        self.norm = build_norm(extras.embed_norm, width)
        self.projection = Linear(width, config.width, True) if extras.embed_width else nn.Identity()

    def forward(
        self,
        ids: Tensor,
        mask: Tensor | None,
        cache: Cache | None,
        types: Tensor | None = None,
        document_start: Tensor | None = None,
    ) -> Tensor:
        places = (
            None
            if document_start is None
            else torch.arange(ids.shape[1], device=ids.device) - document_start
        )
        if mask is not None:
            ids = ids.masked_fill(~mask, 0)  # any id may stand under padding
        x = _look_up(self.embedding, ids, "token ids") * self.scale
        if self.bigrams is not None:
            x = x + self.bigrams.of(ids, mask, cache, places) * self.scale
        if self.positions is not None and places is not None and not self.counts_on:
            x = x + _look_up(self.positions, places, "positions")
        elif self.positions is not None:
            found = self.positions.of(token_frame(x, mask, cache))  # for the real tokens in turn
            x = x + (found if mask is None else take(found, mask.long().cumsum(1) - 1))
        if self.digits is not None:
            x = x + self.digits.of(ids, mask, cache)
        if self.types is not None and types is None:
            x = x + self.types.weight[0]
        elif self.types is not None and types is not None:
            x = x + _look_up(self.types, types if mask is None else types * mask, "token types")
        return self.projection(F.dropout(self.norm(x), self.dropout, self.training))


def _look_up(table: nn.Embedding, ids: Tensor, name: str) -> Tensor:
    try:
        return table(ids)
    except IndexError:  # on a CPU; a GPU would have to be waited for
        raise LoopfoldError(f"{name} must lie between 0 and {table.num_embeddings - 1}") from None


def checked_mask(ids: Tensor, mask: Tensor | None, may_be_longer: bool = False) -> Tensor | None:
    require(
        isinstance(ids, Tensor)
        and ids.ndim == 2
        and ids.numel() > 0
        and ids.dtype in (torch.int32, torch.int64),
        "input_ids must be an integer tensor of shape [batch, sequence], with at least one token",
    )
    if mask is None:
        return None
    mask = torch.as_tensor(mask, device=ids.device)
    new = mask[..., -ids.shape[1] :] if may_be_longer else mask
    require(new.shape == ids.shape, "attention_mask must have the shape of input_ids")
    return new.bool()
