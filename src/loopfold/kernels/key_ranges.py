"""An attention mask as a range of keys for each query, whose size is linear in the length."""

from typing import NamedTuple

import torch
from torch import Tensor


class KeyRanges(NamedTuple):
    """Query i reads the keys from `first[i]` to before `end[i]`, of those that are `seen`.

    If none of them is, it reads them all, so that padding stays finite.
    """

    first: Tensor  # [batch or 1, queries]
    end: Tensor  # [batch or 1, queries]
    seen: Tensor | None = None  # [batch or 1, keys]
    band: tuple[int, int] | None = None  # if known, how far behind and ahead of key i they reach
    skips_own: bool = False  # whether key i is hidden from query i; not with a band

    @classmethod
    def causal(cls, length: int, device: torch.device) -> "KeyRanges":
        """Returns the ranges in which each query reads the keys up to its own."""
        end = torch.arange(1, length + 1, device=device)[None]
        return cls(torch.zeros_like(end), end)

    @classmethod
    def of_all(cls, queries: int, seen: Tensor) -> "KeyRanges":
        """Returns the ranges in which each query reads every key that is `seen`."""
        first = seen.new_zeros(1, queries, dtype=torch.long)
        return cls(first, first + seen.shape[1], seen)

    def mask(self, keys: int) -> Tensor:
        """Returns the ranges as a boolean mask [batch or 1, 1, queries, keys]."""
        places = torch.arange(keys, device=self.end.device)
        inside = (self.first[..., None] <= places) & (places < self.end[..., None])
        if self.skips_own:
            own = torch.arange(inside.shape[1], device=places.device)
            inside = inside & (own[:, None] != places)
        if self.seen is not None:
            seen = inside & self.seen[:, None]
            inside = seen | (inside & ~seen.any(-1, keepdim=True))
        return inside[:, None]
