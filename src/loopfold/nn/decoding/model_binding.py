"""Describes a whole language model to the native kernel, for one choice of depth."""

from ctypes import addressof, c_void_p
from typing import Any

from loopfold.config import schedule as steps
from loopfold.config.schedule import Auto, Depth, PerRow
from loopfold.kernels.cpu import structs
from loopfold.nn.decoding.binding import Binding, is_known, is_plain, norm_record
from loopfold.nn.trunk import steps_by_stage

_STEP_KINDS = steps.Inject, steps.Visit, steps.EndPass  # in the order of the kernel's enum


def can_bind(model: Any, depth: Depth) -> bool:
    """Whether the kernel computes just what the model's own code would."""
    return (
        not isinstance(depth, PerRow)
        and model.is_as_built()
        and model.input.digits is None
        and all(is_known(block) for stage in model.trunk.stages for block in stage.blocks)
        and is_plain(model)
    )


class ModelBinding(Binding):
    def __init__(self, model: Any, depth: Depth) -> None:
        super().__init__(model)
        self._trunk, config, given = model.trunk, model.trunk.config, model.input
        self.loops = steps.loop_counts(config, None if isinstance(depth, Auto | PerRow) else depth)
        self.steps = steps_by_stage(steps.schedule(config, self.loops))
        own = [[self.bind_block(block) for block in stage.blocks] for stage in model.trunk.stages]
        self.blocks = [own[config.owner(index)] for index in range(len(own))]
        self.stages = (structs.StageStruct * len(own))()
        for index in range(len(own)):
            self._bind_stage(index, depth)

        self.record = structs.ModelStruct(
            config.width, len(own), given.scale, addressof(self.stages)
        )
        for name in ("embedding", "bigrams", "positions"):
            setattr(self.record, name, _table(getattr(given, name)))
        self.bind_layer(self.record, "head", model.head)
        self.record.norm = norm_record(model.trunk.norm)

    def _bind_stage(self, index: int, depth: Depth) -> None:
        record, stage, own = self.stages[index], self._trunk.stages[index], self.steps[index]
        record.stride, blocks = own[0].stride, self.blocks[index]
        if isinstance(own[0], steps.Pool | steps.Unpool):
            fold = "unpool"
            if isinstance(own[0], steps.Pool):
                fold = "max pool" if stage.fold.kind == "max" else "pool"
            record.fold, record.ratio, own = structs.FOLDS.index(fold), own[0].ratio, own[1:]
            self.bind(record, "fold_weight", stage.fold.weight)

        listed = (structs.StepStruct * len(own))(*map(_step, own))
        pointers = (c_void_p * len(blocks))(*map(addressof, blocks))
        record.steps, record.blocks = addressof(self.keep(listed)), addressof(self.keep(pointers))
        record.step_count, record.block_count = len(own), len(blocks)
        record.passes = sum(isinstance(step, steps.Visit) for step in own) // len(blocks)

        record.injection = structs.INJECTIONS.index(stage.inject.kind)
        self.bind_layer(record, "inject_weight", stage.inject)
        record.positions, record.norm = _table(stage.positions), norm_record(stage.norm)
        record.repeat_scales = structs.address(getattr(stage, "repeat_scales", None))
        record.damping = stage.damping
        if isinstance(depth, Auto) and self._trunk.config.has_passes(index):
            record.halting = structs.HALTINGS.index("gated" if stage.gate else "settling")
            record.threshold, record.gate = depth.threshold, _table(stage.gate)


def _table(module: Any) -> structs.Matrix:
    """One that is read a row at a time, and so needs no bfloat16 copy."""
    return structs.Matrix.of(getattr(module, "weight", None), getattr(module, "bias", None))


def _step(step: steps.Step) -> structs.StepStruct:
    where = (step.block, step.number) if isinstance(step, steps.Visit) else (0, 0)
    return structs.StepStruct(_STEP_KINDS.index(type(step)), *where)
