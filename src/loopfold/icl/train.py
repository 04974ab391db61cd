"""`loopfold train icl` trains an in-context learner on a function class or on tables."""

import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from loopfold.command import takes
from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig, Prompt
from loopfold.config.overrides import override_model
from loopfold.config.presets import (
    PAPER_DIMS,
    TABLES,
    ends_in_loop,
    paper_learner,
    paper_task,
    preset,
    preset_training,
    with_last_loop,
)
from loopfold.config.records import field_types, override, to_plain
from loopfold.config.stage import parse_layout
from loopfold.data.sources import fingerprint
from loopfold.errors import LoopfoldError, flag, require, require_range, suggest
from loopfold.icl.cells import start_for
from loopfold.icl.config import (
    CELL_CURRICULUM,
    FREQUENCIES,
    PAPER_CURRICULUM,
    CurriculumConfig,
    cell_learner,
    cell_recipe,
    dense_learner,
    dense_recipe,
)
from loopfold.icl.functions import FunctionTask, find_task
from loopfold.icl.learner import Learner
from loopfold.icl.objective import PROBED, VALIDATED, Curriculum, InContext
from loopfold.icl.openml import Tables, find_tables, read_split, table_name
from loopfold.icl.options import TrainICL
from loopfold.models.migrate import has_tied_weights
from loopfold.report.result import RunResult
from loopfold.training.fit import open_run, outcome
from loopfold.training.loop import SAVES, Position
from loopfold.training.run_folder import Identity, RunFolder
from loopfold.training.setup import Setup, Stored, identity_of, recipe_for, reject_pass_loss

log = logging.getLogger(__name__)


TRAINED_BETWEEN = 4 * VALIDATED  # prompts, at least, between two validations
NOTHING_LEARNT = 0.9  # of the error
DIVERGED, DIVERGED_BY = 2, 0.1  # An error that rises by this factor, and by so much more, diverged.


class LearnerSetup(NamedTuple):
    """This is a learner's setup, with what its prompts are drawn from."""

    setup: Setup
    curriculum: CurriculumConfig
    task: FunctionTask | None  # None for tables
    files: list[Path]  # the tables to train on
    held_out: list[Path]


@takes(TrainICL)
def train_icl(options: TrainICL) -> RunResult:
    """Trains an in-context learner in the folder `out`, or resumes the run that is there.

    The result has the run's sizes, and the best model's held-out `error`.
    """
    setup, curriculum, task, files, held_out = icl_setup(options, RunFolder(options.out).identity)
    prompt = setup.config.prompt
    assert prompt
    with open_run(setup, options.budget()) as run:
        if run.result:
            return run.result
        splits = [  # the held-out table is read too, so that a bad one is refused now
            read_split(path, prompt.dims, prompt.examples, options.encoding)
            for path in files + held_out
        ]
        micro_batch = setup.micro_batch()

        torch.manual_seed(options.seed)
        model, source = Learner(setup.config), task or Tables(splits[: len(files)])
        if task and setup.config.has_cells:
            start_for(model, task.prompts(PROBED, prompt.examples + 1, options.seed)[1])
        objective = InContext(model, source, curriculum, setup.recipe.batch_size, options.seed)
        title = _title(setup.config, task.name if task else f"{len(files)} tables")
        paths = [os.fspath(path.resolve()) for path in held_out]
        at = run.fit(objective, setup, options.budget(), micro_batch, title, held_out=paths)

        _warn_of_failures(objective, at)
        return run.finish(outcome(objective, at, ["error"]))


def icl_setup(options: TrainICL, stored_identity: Identity) -> LearnerSetup:
    """Returns a run's model, recipe, curriculum and data.

    A run that resumes keeps its stored recipe, as far as no flag overrides it.
    """
    task, prompt = _task_and_prompt(options)
    stored, is_tied = Stored.of(stored_identity, options.out), has_tied_weights(stored_identity)
    config, curriculum = _model_and_curriculum(options, prompt, stored.config, is_tied)
    reject_pass_loss(config)
    if stored.recipe:
        default = stored.recipe
    elif options.preset:
        default = preset_training(options.preset)[0]
    else:
        default = cell_recipe(prompt) if config.has_cells else dense_recipe(prompt)
    recipe, (files, held_out) = recipe_for(options, default), _tables(options)
    identity = {
        "task": task.identity() if task else prompt.task,
        "data": fingerprint(files),
        "encoding": options.encoding,
        **identity_of(options, config, recipe),
        "syllabus": to_plain(curriculum),
    }
    choices = {
        "symmetric": config.has_cells or curriculum.symmetric,
        "curriculum": curriculum.curriculum,
    }
    deepest = with_last_loop(config, *Curriculum(curriculum, prompt).deepest())
    gap = math.ceil(TRAINED_BETWEEN / recipe.batch_size)
    if options.save_every is None and options.steps and options.steps < SAVES * gap:
        options = replace(options, save_every=gap)  # or a short run would mostly validate
    setup = Setup(options, config, recipe, identity, choices, deepest=deepest)
    return LearnerSetup(setup, curriculum, task, files, held_out)


def _warn_of_failures(objective: InContext, at: Position) -> None:
    if short := objective.curriculum.shortfall():
        log.warning(
            "The budget ended the curriculum at %s. Train for longer, or with another "
            "--curriculum or fewer --curriculum-steps.",
            ", ".join(short),
        )
    best, last = at.best["error"], at.valid["error"]
    if last > DIVERGED * best + DIVERGED_BY:
        log.warning(
            "Training diverged: the error rose from %.3g at step %d to %.3g. The earlier model is "
            "kept. A lower --learning-rate may do better.",
            *(best, at.best["step"], last),
        )
    elif best > NOTHING_LEARNT and not objective.model.prompt.binary:
        log.warning(
            "The error is %.2f, and predicting zero scores 1, so the examples are of no use yet. "
            "Train for longer, or check that each prompt's y is one function of its x.",
            best,
        )


def _title(config: ModelConfig, data: str) -> str:
    assert config.prompt
    size = (
        f"{cost(config).parameters:,} parameters, {'with cells' if config.has_cells else 'dense'}"
    )
    return f"Training at width {config.width} ({size}) on {data} in {config.prompt.dims} dimensions"


def _task_and_prompt(options: TrainICL) -> tuple[FunctionTask | None, Prompt]:
    """Returns the function class, which is None for tables, and the form of the prompts."""
    given = _preset(options)
    named = given.prompt.task if given and given.prompt else None
    wanted = options.task or named or (TABLES if options.data else "linear")
    require(
        (wanted == TABLES) == bool(options.data),
        f"the task {TABLES}, as in the preset looped-{TABLES}, needs tables in --data, and no "
        "other task takes any",
    )
    dims = PAPER_DIMS if options.dims is None else options.dims
    task = None if wanted == TABLES else find_task(wanted, dims)
    name = task.name if task else TABLES
    examples = paper_task(name).examples_per_dim * dims
    prompt = Prompt(
        dims=dims,
        examples=examples if options.examples is None else options.examples,
        binary=task is None,
        task=name,
    )
    return task, replace(prompt, scale=task.variance() ** 0.5) if task else prompt


def _model_and_curriculum(
    options: TrainICL, prompt: Prompt, stored: ModelConfig | None, is_tied: bool
) -> tuple[ModelConfig, CurriculumConfig]:
    """Returns the model and its curriculum. A run that resumes stays the kind that it is."""
    given = _preset(options)
    layout, was_dense = _layout(options, given), stored and not stored.has_cells
    obstacle = _obstacle_to_cells(options, layout)
    require(
        not (options.symmetric and obstacle), f"--symmetric does not suit the options: {obstacle}"
    )
    if given:
        build, curriculum = paper_learner, PAPER_CURRICULUM
    elif obstacle or was_dense or options.symmetric is False:
        build, curriculum = dense_learner, CurriculumConfig(symmetric=is_tied)
    else:
        frequencies = FREQUENCIES if options.frequencies is None else options.frequencies
        prompt = replace(prompt, frequencies=0 if prompt.binary else frequencies)
        build, curriculum = cell_learner, CELL_CURRICULUM
    require(
        options.frequencies is None or build is cell_learner,
        "--frequencies is for the learner with cells",
    )
    config = build(prompt, layout, options.width, options.heads)
    flagged = _with_loop_options(config, options)
    config = override_model(flagged, options.overrides)
    loop = config.stages[-1].loop
    require(
        not loop.is_drawn and loop.window == flagged.stages[-1].loop.window,
        "the curriculum sets a learner's last loop; give --window or --draw-loops, and not --set",
    )
    config.require_causal()

    last, injects = config.shapes[-1], config.stages[-1].loop.inject != "none"
    if ends_in_loop(config) and (given or options.layout):
        curriculum = replace(curriculum, loops=last.loops)
    if given:
        curriculum = replace(curriculum, window=given.stages[-1].loop.window)
    if not injects:  # without injection the loop has no fixed point to settle on
        curriculum = replace(curriculum, loss="last", draw_loops=False, settle=0)
    names = field_types(CurriculumConfig).keys() - {"symmetric"}
    curriculum = override(curriculum, **{name: getattr(options, name) for name in names})
    _reject_unused_options(options, config, curriculum)
    return config, curriculum


def _reject_unused_options(
    options: TrainICL, config: ModelConfig, curriculum: CurriculumConfig
) -> None:
    def refuse(names: str, unless: bool, needs: str) -> None:
        for name in names.split():
            require(unless or getattr(options, name) is None, f"{flag(name)} {needs}")

    refuse(
        "loss settle draw_loops loop_curriculum",
        ends_in_loop(config),
        f"needs a last stage with x, and the layout is {config.layout!r}",
    )
    refuse("curriculum_steps", curriculum.curriculum == "paper", "needs --curriculum paper")
    refuse("loop_curriculum", curriculum.curriculum != "none", "needs a --curriculum")
    if curriculum.loops:
        require_range(
            f"with {curriculum.loops} loops, the window", options.window, 1, curriculum.loops
        )


def _preset(options: TrainICL) -> ModelConfig | None:
    config = None if options.preset is None else preset(options.preset)
    if config and config.prompt is None:
        raise LoopfoldError(f"the preset {options.preset} reads text; train it with train lm")
    return config


def _layout(options: TrainICL, given: ModelConfig | None) -> str:
    """Returns the layout, whose loop count is a placeholder if the curriculum chooses it."""
    if options.layout is not None:
        return options.layout
    shape = given.shapes[0] if given else parse_layout("1x1")[0]
    require(shape.looped or options.loops is None, f"the preset {options.preset} has no loop")
    blocks, loops = options.blocks or shape.blocks, options.loops or shape.loops
    return str(shape._replace(blocks=blocks, loops=loops))


def _with_loop_options(config: ModelConfig, options: TrainICL) -> ModelConfig:
    has_loop = any(shape.looped for shape in config.shapes)
    for name in ("window", "damping"):
        require(
            has_loop or getattr(options, name) is None,
            f"--{name} needs a stage with x, and {config.layout!r} has none",
        )
    given = {"inject": options.inject, "window": options.window, "damping": options.damping}
    stages = tuple(
        replace(stage, loop=override(stage.loop, **given)) if shape.looped == has_loop else stage
        for stage, shape in zip(config.stages, config.shapes, strict=True)
    )
    return replace(config, stages=stages)


def _obstacle_to_cells(options: TrainICL, layout: str) -> str | None:
    """Returns why the options cannot make a learner with cells, or None if they can."""
    if options.preset or any(shape.experts for shape in parse_layout(layout)):
        return "a learner with cells has no preset and no experts"
    try:
        default = cell_learner(Prompt(dims=1, examples=1), layout)
        override_model(_with_loop_options(default, options), options.overrides)
    except LoopfoldError as error:
        return str(error)
    return None


def _tables(options: TrainICL) -> tuple[list[Path], list[Path]]:
    """Returns the tables to train on, and the one that is held out, if any."""
    files = find_tables(options.data)
    if options.hold_out is None:
        return files, []
    name = Path(options.hold_out).name
    held_out = [path for path in files if name in (path.name, table_name(path))]
    require(held_out, f"no table is named {name!r}; {suggest(name, map(table_name, files))}")
    require(len(held_out) < len(files), "no table is left to train on; give more in --data")
    return [path for path in files if path not in held_out], held_out
