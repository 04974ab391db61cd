"""What every `train` command does around its objective."""

import logging
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import NamedTuple

import torch

from loopfold.config.cost import cost
from loopfold.config.footprint import Footprint
from loopfold.config.model import ModelConfig
from loopfold.config.options import NewRunOptions, RecipeOptions, Result, RunOptions
from loopfold.config.overrides import override
from loopfold.config.presets import preset_training
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.errors import require
from loopfold.files import write_record
from loopfold.hardware import Hardware, has_bfloat16, keep_freed_memory, out_of_memory
from loopfold.kernels.expert_operator import path_name
from loopfold.progress import progress
from loopfold.training.board import tensorboard
from loopfold.training.command_line import command_line
from loopfold.training.distributed.group import lost_ranks, world
from loopfold.training.loop import Position, TrainingLoop
from loopfold.training.probe import probe
from loopfold.training.reporting import write_run_report
from loopfold.training.run_folder import BOARD, PROBE, REPORT, RunFolder
from loopfold.training.update import Updater

log = logging.getLogger(__name__)

PROBE_SECONDS, PROBE_SHARE = 10, 0.05  # the more of these, after the budget, for other loop counts


class Planned(NamedTuple):
    """What a `train` command would do, apart from its data and budget."""

    config: ModelConfig
    recipe: Recipe
    others: Result  # further choices that move its score


def recipe_and_budget(options: NewRunOptions, default: Recipe) -> tuple[Recipe, Budget]:
    recipe = default if options.preset is None else preset_training(options.preset)[0]
    return with_flags(recipe, options), new_run_budget(options)


def new_run_budget(options: NewRunOptions) -> Budget:
    if options.preset is None:
        return budget_of(options, Budget(minutes=DEFAULT_MINUTES))
    return budget_of(options, preset_training(options.preset)[1])


def budget_of(options: RunOptions, default: Budget) -> Budget:
    if options.steps is None and options.minutes is None:
        return default
    return Budget(steps=options.steps, minutes=options.minutes)


def hardware_of(options: RunOptions, exact: bool = False) -> Hardware:
    """bfloat16 has too few digits for errors of a thousandth, so an `exact` run must ask."""
    precision = "float32" if exact and options.precision == "auto" else options.precision
    chosen = Hardware.choose(options.device, precision)
    require(
        world().is_distributed or not options.shard,
        "--shard needs several processes; start it as torchrun --nproc-per-node N -m loopfold ...",
    )
    return replace(chosen, shard=options.shard, compile=options.compile)


def with_flags(recipe: Recipe, options: RecipeOptions) -> Recipe:
    given = {field.name: getattr(options, field.name) for field in fields(RecipeOptions)}
    recipe = override(recipe, **given)
    recipe.rows_for_each(world().size)  # refused now, before any long work
    return recipe


def micro_batch(config: ModelConfig, length: int, options: RunOptions, hardware: Hardware) -> int:
    """For rows of `length` tokens. Refuses a model that cannot fit."""
    counted = cost(config, recompute=options.recompute, length=length)
    weights = Footprint(config, "adamw", world().size, hardware.shard).peak_bytes(0, 1)
    fitting = hardware.rows_at_once(length, weights, counted.activation_bytes_per_token)
    return options.micro_batch or fitting


def describe(hardware: Hardware) -> str:
    precision = str(hardware.dtype).removeprefix("torch.")
    if hardware.device.type == "cuda" and not has_bfloat16(hardware.device):
        precision += " (slower, but this GPU has no bfloat16)"
    of_experts = torch.float32 if hardware.device.type == "cpu" else hardware.dtype
    spread = f", {world().size} processes with {'FSDP2' if hardware.shard else 'DDP'}"
    kernel = path_name(hardware.device, of_experts)
    return f"{hardware.device}, {precision}, {kernel} kernel{spread * world().is_distributed}"


def earlier_result(run: RunFolder, budget: Budget, *files: str) -> Result | None:
    if result := run.finished(budget, *files):
        log.info("%s has finished already. A longer budget would continue it.", run.path)
    return result and _with_paths(run, result)


def train(updater: Updater, run: RunFolder, budget: Budget, options: RunOptions) -> Position:
    keep_freed_memory()
    with lost_ranks(), out_of_memory(updater.hardware.device, lambda: updater.rows_at_once):
        loop = TrainingLoop(
            updater, run, budget, options.seed, options.save_every, options.log_every
        )
        run.update(command=command_line(options), result=None)
        forget_probe(run)
        logs = options.tensorboard and world().is_rank_zero
        board = tensorboard(run.path / BOARD, loop.at.step + 1) if logs else nullcontext()
        with progress("training", options.quiet) as report, board as listener:
            at = loop.train(report, listener)
        if not updater.hardware.shard:  # the lead alone could not run the model
            world().on_rank_zero(lambda: _probe(updater, run, at))
    return at


def _probe(updater: Updater, run: RunFolder, at: Position) -> None:
    objective, seconds = updater.objective, max(PROBE_SECONDS, PROBE_SHARE * at.seconds)
    with updater.hardware.autocast():
        found = probe(objective, updater.micro_batch, at.valid[objective.metric], seconds)
    write_record(run.path / PROBE, found)


def forget_probe(run: RunFolder) -> None:
    """For when it is no longer of the folder's model."""
    world().on_rank_zero(lambda: (run.path / PROBE).unlink(missing_ok=True))


def finish(run: RunFolder, result: Result) -> Result:
    """The report goes first, since a run with a result is not touched again."""
    world().on_rank_zero(lambda: write_run_report(run.path, run.record | {"result": result}))
    run.update(result=result)
    return _with_paths(run, result)


def _with_paths(run: RunFolder, result: Result) -> Result:
    return {"out": str(run.path), "report": str(run.path / REPORT), **result}


def record_result(
    run: RunFolder, config: ModelConfig, at: Position, *metrics: str, **facts: str
) -> Result:
    result = {
        **facts,
        "layout": config.layout,
        "width": config.width,
        "parameters": cost(config).parameters,
        "steps": at.step,
        "tokens": at.tokens,
        "seconds": at.seconds,
        **{name: at.valid[name] for name in metrics},
    }
    return finish(run, result)
