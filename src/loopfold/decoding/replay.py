"""Decoding on CUDA: the step that reads one token in each row is recorded once, and replayed.

A fold runs only on some steps, so there is one graph for each set of strides that get a state.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loopfold.config.schedule import Auto, Depth, PerRow
from loopfold.decoding.causal import CausalModel
from loopfold.errors import first_line
from loopfold.kernels.gpu.graphs import Graph
from loopfold.kernels.gpu.support import uses_triton
from loopfold.nn.block import Block
from loopfold.nn.cache import Cache
from loopfold.nn.inspection import Snapshot, has_global_hooks, is_hooked
from loopfold.nn.layers import Positions

log = logging.getLogger(__name__)


def fixed_step(
    model: CausalModel, ids: Tensor, cache: Cache, due: frozenset[int], depth: Depth
) -> Tensor:
    """The logits after ids [batch, 1]. No value is read, and the cache changes only in place."""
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
        """`lengths` are the tokens in each row of the cache. None leaves the step to the caller."""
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
        """A kind of step runs plainly the first time, which loads its kernels."""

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
    """Not if states leave their loops early, nor past a user's code, which it would not call."""
    weight = model.head.weight
    has_experts = any(shape.experts for shape in model.config.shapes)
    return (
        weight.is_cuda
        and not isinstance(depth, Auto | PerRow)
        and not is_hooked(model)
        and all(part.is_as_built() for part in model.modules() if isinstance(part, Block))
        and (not has_experts or uses_triton(weight.device, weight.dtype))
    )
