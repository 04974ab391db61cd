"""Decoding on a CPU, where one call of the native kernel takes tokens through the whole model.

Each row has a cache of its own, so there is no padding, in arithmetic or in memory.
"""

from collections.abc import Iterator, Sequence
from ctypes import addressof, c_void_p
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.config.schedule import (
    Auto,
    Depth,
    EndPass,
    Inject,
    PerRow,
    Pool,
    Step,
    Unpool,
    Visit,
    loop_counts,
    schedule,
)
from loopfold.config.stage import StageConfig
from loopfold.decoding.interface import BatchRow
from loopfold.decoding.native_step import (
    Binding,
    NativeCache,
    is_known,
    is_plain,
    kernel_for,
    norm_record,
)
from loopfold.decoding.torch_decoder import Group, TorchDecoder
from loopfold.errors import LoopfoldError, require
from loopfold.kernels.cpu import native, structs
from loopfold.nn.cache import LAST_TOKEN, Cache, StageCache
from loopfold.nn.sequence import ceil_div
from loopfold.nn.trunk import steps_by_stage

TOKENS_AT_ONCE = 512  # of prompts, so that their states stay in the processor's cache
MAX_RESERVED = 512  # new tokens in each row, after which its room doubles


_STEP_KINDS = Inject, Visit, EndPass  # in the order of the kernel's enum


def can_bind(model: Any, depth: Depth) -> bool:
    """Whether the kernel computes just what the model's own code would."""
    return (
        not isinstance(depth, PerRow)
        and model.is_as_built()
        and model.input.digits is None
        and all(is_known(block) for stage in model.trunk.stages for block in stage.blocks)
        and not any(_runs_own_part(stage, depth) for stage in model.config.stages)
        and is_plain(model)
    )


def _runs_own_part(stage: StageConfig, depth: Depth) -> bool:
    halts = isinstance(depth, Auto) and stage.loop.gate and stage.loop.gate.is_own
    return bool(halts or stage.loop.part or not isinstance(stage.pool, str))


class ModelBinding(Binding):
    """Describes a whole language model to the native kernel, for one choice of loops."""

    def __init__(self, model: Any, depth: Depth) -> None:
        super().__init__(model)
        self._trunk, config, given = model.trunk, model.trunk.config, model.input
        self.loops = loop_counts(config, None if isinstance(depth, Auto | PerRow) else depth)
        self.steps = steps_by_stage(schedule(config, self.loops))
        self.blocks = list(map(self._bind_blocks, range(len(self.steps))))
        self.stages = (structs.StageStruct * len(self.steps))()
        for index in range(len(self.steps)):
            self._bind_stage(index, depth)

        self.record = structs.ModelStruct(
            config.width, len(self.steps), given.scale, addressof(self.stages)
        )
        for name in ("embedding", "bigrams", "positions"):
            setattr(self.record, name, _table(getattr(given, name)))
        self.bind_layer(self.record, "head", model.head)
        self.record.norm = norm_record(model.trunk.norm)

    def _bind_blocks(self, index: int) -> list[structs.BlockStruct]:
        """Returns the records of a stage's blocks, once for each pass that has its own adapters."""
        stages = self._trunk.stages
        blocks = stages[self._trunk.config.owner(index)].blocks
        by_pass = stages[index].adapters or [[None] * len(blocks)]
        return [self.bind_block(*pair) for own in by_pass for pair in zip(blocks, own, strict=True)]

    def _bind_stage(self, index: int, depth: Depth) -> None:
        record, stage, own = self.stages[index], self._trunk.stages[index], self.steps[index]
        record.stride, blocks = own[0].stride, self.blocks[index]
        if isinstance(own[0], Pool | Unpool):
            fold = "unpool"
            if isinstance(own[0], Pool):
                fold = "max pool" if stage.fold.kind == "max" else "pool"
            record.fold, record.ratio, own = structs.FOLDS.index(fold), own[0].ratio, own[1:]
            self.bind(record, "fold_weight", stage.fold.weight)

        listed = (structs.StepStruct * len(own))(*map(_step, own))
        pointers = (c_void_p * len(blocks))(*map(addressof, blocks))
        record.steps, record.blocks = addressof(self.keep(listed)), addressof(self.keep(pointers))
        record.variants = len(stage.adapters or [None])
        record.step_count, record.block_count = len(own), len(blocks) // record.variants
        record.passes = sum(isinstance(step, Visit) for step in own) // record.block_count

        record.injection = structs.INJECTIONS.index(stage.inject.kind)
        self.bind_layer(record, "inject_weight", stage.inject)
        record.positions, record.norm = _table(stage.positions), norm_record(stage.norm)
        record.repeat_scales = structs.address(getattr(stage, "repeat_scales", None))
        record.inject_scale = structs.address(stage.inject.scale)
        record.damping = stage.damping
        if isinstance(depth, Auto) and self._trunk.config.has_passes(index):
            record.halting = structs.HALTINGS.index("gated" if stage.gate else "settling")
            record.threshold, record.gate = depth.threshold, _table(stage.gate)


def _table(module: Any) -> structs.Matrix:
    """Describes a weight that is read a row at a time, and so needs no bfloat16 copy."""
    return structs.Matrix.of(getattr(module, "weight", None), getattr(module, "bias", None))


def _step(step: Step) -> structs.StepStruct:
    where = (step.block, step.number) if isinstance(step, Visit) else (0, 0)
    return structs.StepStruct(_STEP_KINDS.index(type(step)), *where)


class _Reading(NamedTuple):
    """The tokens of one row that one call of the kernel reads."""

    row: BatchRow
    start: int
    tokens: list[int]
    asked: int  # how many of the last tokens get logits


class _Memory:
    """One row's cache: each stage's keys and values, and the states that its fold reads."""

    def __init__(self, binding: ModelBinding) -> None:
        self.binding, self.room = binding, 0
        self.stores = [StageCache(stage.passes, stage.block_count, 0) for stage in binding.stages]
        self.folded: dict[int, Tensor] = {}
        self.records = (structs.Memory * len(self.stores))()

    def grow(self, tokens: int) -> None:
        like, self.room = torch.empty(1, dtype=torch.float32, device="cpu"), tokens
        for index, (stage, store) in enumerate(zip(self.binding.stages, self.stores, strict=True)):
            block = self.binding.blocks[index][0]
            heads, parts = block.kept
            data = store.with_room(like, heads, ceil_div(tokens, stage.stride), block.size, parts)
            if stage.fold:
                stride, _, width = _folded_shape(stage, block.width)
                old = self.folded.get(index, like.new_empty(0, width))
                self.folded[index] = F.pad(old, (0, 0, 0, ceil_div(tokens, stride) - len(old)))
            self.records[index].store = structs.StoreStruct.of(data)
            self.records[index].folded = structs.address(self.folded.get(index))

    def as_cache(self, row: BatchRow) -> Cache:
        """Returns the cache that the model's own `forward` would have left."""
        cache, binding = NativeCache(self.room), self.binding
        cache.lengths, cache.loops = torch.tensor([row.cached], device="cpu"), binding.loops
        cache.steps, cache.stores = binding.steps, dict(enumerate(self.stores))
        for index, states in self.folded.items():
            stride, held, _ = _folded_shape(binding.stages[index], binding.record.width)
            so_far = F.pad(states[: ceil_div(row.cached, stride)], (0, 0, held, 0))
            cache.held[index] = so_far[None, -held:]
        if binding.record.bigrams.outputs and row.cached:
            last = row.tokens[row.cached - 1]
            cache.held[LAST_TOKEN] = cache.lengths.new_tensor([[[last + 1]]])
        return cache


def _folded_shape(stage: structs.StageStruct, width: int) -> tuple[int, int, int]:
    """Returns the stride of the states that a fold reads, how many it holds, and their width."""
    if structs.FOLDS[stage.fold] == "unpool":
        return stage.stride * stage.ratio, 1, stage.fold_weight.outputs or width
    return stage.stride // stage.ratio, stage.ratio - 1, width


class NativeDecoder:
    """Gives the logits for rows and their drafts, by the native kernel alone."""

    def __init__(self, kernel: native.Kernel, model: Any, depth: Depth, new: int) -> None:
        self.kernel, self.model, self.depth = kernel, model, depth
        self.binding = ModelBinding(model, depth)
        self._bigrams, self._vocabulary = model.input.bigrams, self.binding.record.embedding.outputs
        self._reserved = min(new, MAX_RESERVED)
        self._memories: dict[BatchRow, _Memory] = {}
        tables = [(self.binding.record.positions.outputs, 1)]
        tables += [(stage.positions.outputs, stage.stride) for stage in self.binding.stages]
        # The most tokens that each table of learned positions allows, with its size.
        self._limits = [(ceil_div(size, step) * step, size) for size, step in tables if size]
        self.longest = min([model.config.context, *(most for most, _ in self._limits)])

    @classmethod
    def of(cls, model: Any, depth: Depth, new: int) -> "NativeDecoder | None":
        """Returns None unless the kernel can run this model. `new` tokens may follow each row."""
        kernel = kernel_for(torch.empty(1, dtype=torch.float32, device="cpu"))
        return cls(kernel, model, depth, new) if kernel and can_bind(model, depth) else None

    def logits(self, rows: Sequence[BatchRow]) -> Tensor:
        """Returns, row by row, the logits after its tokens and after each token of its draft.

        A row that is left out has ended.
        """
        readings = [_Reading(row, row.cached, row.unread, len(row.draft) + 1) for row in rows]
        if all(row.cached for row in rows) and len(rows) == len(self._memories):
            return self._read(readings)
        is_first = not self._memories
        self._memories = {row: self._memories.get(row) or _Memory(self.binding) for row in rows}
        # A row that starts afresh is read alone, so that no bit depends on when the others do.
        calls = [readings]
        if not (is_first or all(row.cached for row in rows)):
            calls = [[reading] for reading in readings if not reading.start]
            calls += [[reading for reading in readings if reading.start]]
        found: dict[BatchRow, Tensor] = {}
        for call in (part for whole in calls for part in _in_parts(whole)):
            logits = self._read(call).split([reading.asked for reading in call])
            found |= zip((reading.row for reading in call), logits, strict=True)
        return torch.cat([found[row] for row in rows])

    def handed_over(self, rows: Sequence[BatchRow]) -> TorchDecoder:
        """Returns a decoder that goes on from here, for a model that has been changed."""
        groups = [Group([row], self._memories[row].as_cache(row)) for row in rows]
        return TorchDecoder(self.model, self.depth, groups)

    def _read(self, readings: list[_Reading]) -> Tensor:
        records: list[int] = []
        ids: list[int] = []
        pairs: list[int] = []
        for row, start, tokens, asked in readings:
            memory, end = self._memories[row], start + len(tokens)
            if end > self.longest:
                self._require_positions(end)
            if end > memory.room:
                wanted = max(len(row.tokens) + self._reserved, 2 * memory.room)
                memory.grow(max(end, min(wanted, self.longest)))
            records += start, len(tokens), asked, addressof(memory.records)
            ids += tokens
            if self._bigrams is not None:
                pairs += self._bigrams.rows_of(row.tokens[start - 1] if start else None, tokens)
        if not 0 <= min(ids) <= max(ids) < self._vocabulary:
            raise LoopfoldError(f"token ids must lie between 0 and {self._vocabulary - 1}")
        return self.kernel.decode(self.binding.use(self.kernel), records, ids, pairs)

    def _require_positions(self, end: int) -> None:
        for most, size in self._limits:
            require(end <= most, f"the input is longer than the model's {size} learned positions")


def _in_parts(readings: list[_Reading]) -> Iterator[list[_Reading]]:
    """Cuts prompts, so that no call has more than `TOKENS_AT_ONCE` of their tokens."""
    part: list[_Reading] = []
    room = TOKENS_AT_ONCE
    for row, start, tokens, asked in readings:
        while len(tokens) - asked >= room:
            yield [*part, _Reading(row, start, tokens[:room], 0)]
            part, start, tokens, room = [], start + room, tokens[room:], TOKENS_AT_ONCE
        part.append(_Reading(row, start, tokens, asked))
        room -= len(tokens) - asked
    if part:
        yield part
