"""Decoding through the model's own `forward`, which serves every device, part and hook."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from loopfold.config.schedule import Depth
from loopfold.decoding.causal import BatchRow, CausalModel
from loopfold.decoding.replay import Replay, can_replay
from loopfold.nn.cache import Cache

TOKENS_AT_ONCE = 1024  # of a prompt, over all rows, so that a long one takes little memory
MAX_RESERVED = 4096  # new tokens, since most texts end long before a huge limit
MAX_PADDING = 512  # tokens that are not worth another call of the model at every step


@dataclass
class Group:
    """Rows that are padded to one length, and share a cache."""

    rows: list[BatchRow]
    cache: Cache
    replay: Replay | None = None


class TorchDecoder:
    """Rows of very different lengths go into different groups. It takes no drafts."""

    def __init__(self, model: CausalModel, depth: Depth, groups: list[Group]) -> None:
        self.model, self.depth, self.groups = model, depth, groups

    @classmethod
    def of(cls, model: CausalModel, depth: Depth, rows: list[BatchRow], new: int) -> "TorchDecoder":
        """Makes room for `new` tokens after each row."""
        groups = []
        for own in _of_like_length(rows):
            replay = Replay(model, depth) if can_replay(model, depth) else None
            longest = max(len(row.tokens) for row in own) + min(new, MAX_RESERVED)
            room = min(longest, model.config.context) + (replay.spare if replay else 0)
            groups.append(Group(own, Cache(room), replay))
        return cls(model, depth, groups)

    def logits(self, rows: Sequence[BatchRow]) -> Tensor:
        """Returns the logits after each row's tokens. A row that is left out has ended."""
        going = set(rows)
        self.groups = [group for group in self.groups if not going.isdisjoint(group.rows)]
        parts = [self._logits(group, going) for group in self.groups]
        if len(parts) == 1:
            return parts[0]
        by_row = {
            row: logits
            for group, part in zip(self.groups, parts, strict=True)
            for row, logits in zip(group.rows, part, strict=True)
        }
        return torch.stack([by_row[row] for row in rows])

    def _logits(self, group: Group, going: set[BatchRow]) -> Tensor:
        model, device = self.model, self.model.head.weight.device
        if not going.issuperset(group.rows):
            kept = [place for place, row in enumerate(group.rows) if row in going]
            group.rows = [group.rows[place] for place in kept]
            group.cache = group.cache.selected(torch.tensor(kept, device=device))
        unread, cached = [row.unread for row in group.rows], [row.cached for row in group.rows]
        if not all(cached):
            group.cache.forget(torch.tensor(cached, device=device) == 0)
        logits = group.replay.next_logits(unread, cached, group.cache) if group.replay else None
        if logits is None:
            logits = model.logits(prefill(model, unread, group.cache, self.depth), group.cache)
        return logits


def _of_like_length(rows: list[BatchRow]) -> list[list[BatchRow]]:
    """A new group begins where halving the length spares the shorter rows enough padding."""
    groups: list[list[BatchRow]] = []
    for done, row in enumerate(sorted(rows, key=lambda row: -len(row.tokens))):
        gap = len(groups[-1][0].tokens) - len(row.tokens) if groups else 0
        if not groups or (gap >= len(row.tokens) and gap * (len(rows) - done) > MAX_PADDING):
            groups.append([])
        groups[-1].append(row)
    return [sorted(group, key=lambda row: row.number) for group in groups]


def prefill(
    model: CausalModel, rows: Sequence[Sequence[int]], cache: Cache, depth: Depth
) -> Tensor:
    """Reads more tokens into the cache, and returns each row's last hidden state."""
    ids, mask = _left_padded(rows, model.head.weight.device)
    size = max(1, TOKENS_AT_ONCE // len(rows))
    for first in range(0, ids.shape[1], size):
        chunk = slice(first, first + size)
        real = None if mask is None or mask[:, first].all() else mask[:, chunk]
        hidden = model.hidden(ids[:, chunk], real, depth, cache).hidden
    return hidden[:, -1]


def _left_padded(
    rows: Sequence[Sequence[int]], device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Returns the ids, and their mask unless all rows are as long."""
    size = max(map(len, rows))
    gaps = [size - len(row) for row in rows]
    padded = [[0] * gap + list(row) for gap, row in zip(gaps, rows, strict=True)]
    ids = torch.tensor(padded, device=device)
    if not any(gaps):
        return ids, None
    return ids, torch.arange(size, device=device) >= torch.tensor(gaps, device=device)[:, None]
