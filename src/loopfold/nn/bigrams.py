"""A vector for each pair of neighbouring tokens, which adds parameters but no arithmetic."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.nn.cache import Cache
from loopfold.nn.sequence import Number

HELD = -2  # the cache keeps each row's last token beside the states that the folds hold
# Stored models depend on this hash. With ids below 2^24, it fits in 64 bits.
PRIME, FOR_EARLIER, FOR_OWN = 2**31 - 1, 1_327_217_885, 889_516_853


class BigramEmbedding(nn.Embedding):
    """Pairs are hashed into the table, so some share a row. It starts as zeros."""

    def __init__(self, rows: int, width: int, openers: tuple[int, ...]) -> None:
        """A token among `openers` begins a document, and so is paired with none before it."""
        super().__init__(rows, width)
        self.openers = openers

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def of(
        self, ids: Tensor, mask: Tensor | None, cache: Cache | None, places: Tensor | None = None
    ) -> Tensor:
        """[batch, sequence, width]. `places` counts each token from its document's first."""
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
    """One more than the id of the real token before each, or 0 if there is none."""
    held = None if cache is None else cache.held.get(HELD)
    joined = F.pad(ids + 1, (1, 0)) if held is None else torch.cat([held[:, 0], ids + 1], 1)
    if mask is not None:
        places = torch.arange(joined.shape[1], device=ids.device)
        joined = joined.gather(1, places.where(F.pad(mask, (1, 0)), 0).cummax(1).values)
    if cache is not None:
        cache.held[HELD] = joined[:, -1:, None]
    return joined[:, :-1]
