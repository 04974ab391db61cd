"""The input map for tokens: their embedding, and those of positions, digits and bigrams."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.encoder import EncoderConfig
from loopfold.config.model import DigitPositions, ModelConfig
from loopfold.errors import LoopfoldError, require
from loopfold.nn.cache import DIGIT_COUNT, LAST_TOKEN, Cache
from loopfold.nn.layers import Linear, Positions, build_norm
from loopfold.nn.sequence import Number, sequence_info, take

# Stored models depend on this hash. With ids below 2^24, it fits in 64 bits.
PRIME, FOR_EARLIER, FOR_OWN = 2**31 - 1, 1_327_217_885, 889_516_853


def checked_mask(ids: Tensor, mask: Tensor | None, may_be_longer: bool = False) -> Tensor | None:
    """Checks a call's ids and attention mask, and returns the mask as booleans.

    If it `may_be_longer`, it may also cover cached tokens, whose columns are dropped.
    """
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


class TokenInput(nn.Module):
    """Embeds ids [batch, sequence] as [batch, sequence, width], with each table of the config."""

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
        self.widens = False  # whether it gives float32 from tables that are stored in 16 bits
        self.counts_on = config.separate_documents  # positions do not restart at a document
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
        places = None  # counted from the start of each token's document
        if document_start is not None:
            places = torch.arange(ids.shape[1], device=ids.device) - document_start
        if mask is not None:
            ids = ids.masked_fill(~mask, 0)  # any id may stand under padding
        x = _look_up(self.embedding, ids, "token ids")
        x = (x.float() if self.widens else x) * self.scale
        if self.bigrams is not None:
            x = x + self.bigrams.of(ids, mask, cache, places).to(x.dtype) * self.scale
        if self.positions is not None and places is not None and not self.counts_on:
            x = x + _look_up(self.positions, places, "positions")
        elif self.positions is not None:
            found = self.positions.of(sequence_info(x, mask, cache))  # for the real tokens in turn
            x = x + (found if mask is None else take(found, mask.long().cumsum(1) - 1))
        if self.digits is not None:
            x = x + self.digits.of(ids, mask, cache)
        if self.types is not None and types is not None:
            x = x + _look_up(self.types, types if mask is None else types * mask, "token types")
        elif self.types is not None:
            x = x + self.types.weight[0]
        return self.projection(F.dropout(self.norm(x), self.dropout, self.training))


def _look_up(table: nn.Embedding, ids: Tensor, name: str) -> Tensor:
    try:
        return table(ids)
    except IndexError:  # on a CPU; a GPU would have to be waited for
        raise LoopfoldError(f"{name} must lie between 0 and {table.num_embeddings - 1}") from None


class DigitEmbedding(nn.Embedding):
    """Embeds each digit's place within its number, so that digits of one place can match.

    In training each row's places are shifted or shuffled, so that all of the table is learnt. A
    digit past the end of the table takes its last place.
    """

    def __init__(self, config: DigitPositions, width: int) -> None:
        super().__init__(config.places, width)
        self.config = config

    def of(self, ids: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor:
        """Returns [batch, sequence, width], with zeros for a token that is no digit."""
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
        digit = real & torch.stack([ids == token for token in self.config.tokens]).any(0)
        if self.config.from_end:
            counts = _counts(digit.flip(1), real.flip(1), None).flip(1)
        else:
            counts = _counts(digit, real, cache)
        if self.training and self.config.most_offset:
            counts = counts + torch.randint_like(counts[:, :1], self.config.most_offset + 1)
        places = (counts - 1).clamp(0, self.num_embeddings - 1)
        if self.training and self.config.shuffled:
            order = torch.rand(len(ids), self.num_embeddings, device=ids.device).argsort(1)
            places = order.gather(1, places)
        return F.embedding(places, self.weight).where(digit[..., None], 0)


def _counts(digit: Tensor, real: Tensor, cache: Cache | None) -> Tensor:
    """Counts the digits since the last real token that is no digit."""
    digits = digit.cumsum(1)
    if cache is not None and DIGIT_COUNT in cache.held:
        digits = digits + cache.held[DIGIT_COUNT][:, 0]
    counts = digits - digits.where(real & ~digit, 0).cummax(1).values
    if cache is not None:
        cache.held[DIGIT_COUNT] = counts[:, -1:, None]
    return counts


class BigramEmbedding(nn.Embedding):
    """Embeds each pair of neighbouring tokens, which adds parameters but no arithmetic.

    Pairs are hashed into the table, so some share a row. It starts as zeros.
    """

    def __init__(self, rows: int, width: int, openers: tuple[int, ...]) -> None:
        """A token among `openers` begins a document, and so is paired with none before it."""
        super().__init__(rows, width)
        self.openers = openers

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def of(
        self, ids: Tensor, mask: Tensor | None, cache: Cache | None, places: Tensor | None = None
    ) -> Tensor:
        """Returns [batch, sequence, width]. `places` counts tokens from their document's start."""
        ids = ids.long()
        earlier = _earlier(ids, mask, cache)
        if places is not None:
            earlier = earlier.masked_fill(places == 0, 0)
        for token in self.openers:
            earlier = earlier.masked_fill(ids == token, 0)
        return self(self._hash(earlier, ids))

    def rows_of(self, before: int | None, tokens: list[int]) -> list[int]:
        """Returns the rows that `of` reads for one sequence's tokens, which follow `before`."""
        pairs = zip([-1 if before is None else before, *tokens], tokens, strict=False)
        return [self._hash(0 if own in self.openers else last + 1, own) for last, own in pairs]

    def _hash(self, earlier: Number, own: Number) -> Number:
        return (earlier * FOR_EARLIER + own * FOR_OWN) % PRIME % self.num_embeddings


def _earlier(ids: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor:
    """Returns one more than the id of the real token before each, or 0 if there is none."""
    held = None if cache is None else cache.held.get(LAST_TOKEN)
    joined = F.pad(ids + 1, (1, 0)) if held is None else torch.cat([held[:, 0], ids + 1], 1)
    if mask is not None:
        places = torch.arange(joined.shape[1], device=ids.device)
        joined = joined.gather(1, places.where(F.pad(mask, (1, 0)), 0).cummax(1).values)
    if cache is not None:
        cache.held[LAST_TOKEN] = joined[:, -1:, None]
    return joined[:, :-1]
