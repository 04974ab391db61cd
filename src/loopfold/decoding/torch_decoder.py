"""Decoding through the model's own `forward`, which serves every device, part and hook.

On CUDA, the step that reads one token in each row is recorded as a graph and replayed.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopfold.config.schedule import Auto, Depth, PerRow
from loopfold.decoding.interface import BatchRow, CausalModel
from loopfold.decoding.native_step import NativeCache
from loopfold.errors import first_line
from loopfold.kernels.gpu.experts import uses_triton
from loopfold.kernels.gpu.graphs import Graph
from loopfold.nn.block import Block
from loopfold.nn.cache import Cache
from loopfold.nn.layers import Positions
from loopfold.nn.module_tools import Snapshot, has_global_hooks, is_hooked

log = logging.getLogger(__name__)


TOKENS_AT_ONCE = 1024  # of a prompt, over all rows, so that a long one takes little memory
MAX_RESERVED = 4096  # new tokens, since most texts end long before a huge limit
MAX_PADDING = 512  # tokens that are not worth another call of the model at every step


@dataclass
class Group:
    """Holds rows that are padded to one length, and share a cache."""

    rows: list[BatchRow]
    cache: Cache
    replay: "Replay | None" = None


class TorchDecoder:
    """Gives the logits for rows, in groups of similar length. It takes no drafts."""

    def __init__(self, model: CausalModel, depth: Depth, groups: list[Group]) -> None:
        self.model, self.depth, self.groups = model, depth, groups

    @classmethod
    def of(cls, model: CausalModel, depth: Depth, rows: list[BatchRow], new: int) -> "TorchDecoder":
        """Returns a decoder with room for `new` tokens after each row."""
        groups = []
        for own in _of_like_length(rows):
            replay = Replay(model, depth) if can_replay(model, depth) else None
            longest = max(len(row.tokens) for row in own) + min(new, MAX_RESERVED)
            room = min(longest, model.config.context) + (replay.spare if replay else 0)
            groups.append(Group(own, NativeCache(room), replay))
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
    """Groups rows, and starts a new group where halving the length saves enough padding."""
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


def fixed_step(
    model: CausalModel, ids: Tensor, cache: Cache, due: frozenset[int], depth: Depth
) -> Tensor:
    """Returns the logits after ids [batch, 1], in a way that a CUDA graph can record.

    It reads no tensor's value, and changes the cache only in place.
    """
    lengths, held = cache.lengths, dict(cache.held)
    assert lengths is not None
    cache.due = due
    try:
        logits = model.logits(model.hidden(ids, None, depth, cache).hidden[:, 0], cache)
        lengths.copy_(cache.start(len(ids), ids.device))
        for stage, states in held.items():
            states.copy_(cache.held[stage])
    finally:
        cache.due, cache.lengths, cache.held = None, lengths, held
    return logits


class Replay:
    """Records and replays the decoding steps of one cache as CUDA graphs.

    A fold runs only on some steps, so there is one graph for each set of strides that get a state.
    """

    def __init__(self, model: Any, depth: Depth) -> None:
        self.model, self.depth = model, depth
        self.strides = {shape.stride for shape in model.config.shapes} | {1}
        self.spare = max(self.strides)  # tokens of room, where rows with no new state write
        tables = (part.num_embeddings for part in model.modules() if isinstance(part, Positions))
        self.longest = min(tables, default=model.config.context)
        self.has_failed = False
        self._graphs: dict[frozenset[int], Graph | None] = {}  # None after one plain run
        self._lengths: Tensor | None = None  # the tensor of the cache that they were made for
        self._snapshot: Snapshot | None = None

    def next_logits(
        self, rows: Sequence[Sequence[int]], lengths: Sequence[int], cache: Cache
    ) -> Tensor | None:
        """Returns the logits after the rows' tokens, or None if the caller must run this step.

        `lengths` counts the tokens in each row of the cache.
        """
        self._snapshot = self._snapshot or Snapshot(self.model.modules())
        if has_global_hooks() or not self._snapshot.holds():  # `on_token` has changed the model
            self.has_failed = True
        is_one_token = cache.lengths is not None and max(map(len, rows)) == 1
        if self.has_failed or not is_one_token or max(lengths) >= self.longest:
            return None
        if max(lengths) + self.spare > cache.reserved:
            cache.reserved, self._lengths = 2 * (max(lengths) + self.spare), None
        if cache.lengths is not self._lengths:  # rows have ended, or have started afresh
            self._graphs, self._lengths = {}, cache.lengths
            cache.held = {stage: states.clone() for stage, states in cache.held.items()}

        ids = torch.tensor(rows, device="cpu")
        due = frozenset(s for s in self.strides if any(length % s == 0 for length in lengths))
        if graph := self._graphs.get(due):
            return graph([ids])
        return self._learn(ids.to(self.model.head.weight.device), cache, due)

    def _learn(self, ids: Tensor, cache: Cache, due: frozenset[int]) -> Tensor | None:
        """Runs a new kind of step plainly, which loads its kernels, and records it next time."""

        def step() -> Tensor:
            return fixed_step(self.model, ids, cache, due, self.depth)

        if due not in self._graphs:
            self._graphs[due] = None
            return step()
        pool = next((graph.pool() for graph in self._graphs.values() if graph), None)
        try:
            graph = self._graphs[due] = Graph(step, [ids], pool)
        except RuntimeError as error:
            log.warning("Decoding goes on without a CUDA graph: %s.", first_line(error))
            self.has_failed = True
            return None
        return graph([ids])


def can_replay(model: Any, depth: Depth) -> bool:
    """Whether a CUDA graph can run the model. It would skip early exits and a user's code."""
    weight = model.head.weight
    has_experts = any(shape.experts for shape in model.config.shapes)
    return (
        weight.is_cuda
        and not isinstance(depth, Auto | PerRow)
        and not is_hooked(model)
        and all(part.is_as_built() for part in model.modules() if isinstance(part, Block))
        and (not has_experts or uses_triton(weight.device, weight.dtype))
    )
