"""`loopfold train icl`

From the options of `train icl` to a learner's config and its curriculum.
"""

import logging
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path

from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig, Prompt
from loopfold.config.options import Result, takes
from loopfold.config.overrides import set_in_model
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
from loopfold.config.records import override, to_plain
from loopfold.config.stage import parse_layout
from loopfold.data.sources import fingerprint
from loopfold.errors import LoopfoldError, flag, require, require_range, suggest
from loopfold.icl.config import (
    PAPER_CURRICULUM,
    SPARE_IN_STREAM,
    CurriculumConfig,
    tuned_learner,
    tuned_recipe,
)
from loopfold.icl.functions import FunctionTask, find_task, is_built_in
from loopfold.icl.learner import Learner
from loopfold.icl.objective import Curriculum, InContext
from loopfold.icl.openml import Tables, find_tables, read_split, table_name
from loopfold.icl.options import TrainICL
from loopfold.training.fit import fit_job
from loopfold.training.job import Job
from loopfold.training.loop import Position
from loopfold.training.run_folder import RunFolder

log = logging.getLogger(__name__)


MIN_COPIES = 3  # of x in the stream, for tied weights: as many as a packed token has


def task_and_prompt(options: TrainICL) -> tuple[FunctionTask | None, Prompt]:
    """There is no task where the prompts come from tables."""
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


def model_and_curriculum(options: TrainICL, prompt: Prompt) -> tuple[ModelConfig, CurriculumConfig]:
    given = _preset(options)
    build = paper_learner if given else tuned_learner
    config = build(prompt, _layout(options, given), options.width, options.heads)
    flagged = _with_loop_options(config, options)
    config = set_in_model(flagged, options.settings)
    loop = config.stages[-1].loop
    require(
        not loop.is_drawn and loop.window == flagged.stages[-1].loop.window,
        "the curriculum sets a learner's last loop; give --window or --draw-loops, and not --set",
    )
    config.require_causal()

    last, injects = config.shapes[-1], config.stages[-1].loop.inject != "none"
    curriculum = PAPER_CURRICULUM if given else CurriculumConfig(symmetric=is_built_in(prompt.task))
    if obstacle := _obstacle_to_symmetry(config):
        require(not options.symmetric, f"--symmetric needs {obstacle}")
        curriculum = replace(curriculum, symmetric=False)
    if ends_in_loop(config) and (given or options.layout):
        curriculum = replace(curriculum, loops=last.loops)
    if given:
        curriculum = replace(curriculum, window=given.stages[-1].loop.window)
    if not injects:  # without injection the loop has no fixed point to settle on
        curriculum = replace(curriculum, loss="last", draw_loops=False, settle=0)
    names = {field.name for field in fields(CurriculumConfig)} & {
        field.name for field in fields(options)
    }
    curriculum = override(curriculum, **{name: getattr(options, name) for name in names})
    _refuse_idle_options(options, config, curriculum)
    return config, curriculum


def _refuse_idle_options(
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
    """If the curriculum chooses the loop count, the count written here is a placeholder."""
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


def _obstacle_to_symmetry(config: ModelConfig) -> str | None:
    assert config.prompt
    least = MIN_COPIES * config.prompt.dims + SPARE_IN_STREAM
    if config.prompt.tokens != "packed" or any(shape.experts for shape in config.shapes):
        return "the default learner: no preset, and no experts"
    if any(
        part.kind not in ("dense", "stick-breaking", "mlp")
        for s in config.stages
        for part in s.parts
    ):
        return "dense or stick-breaking attention, and an MLP"
    return f"a --width of at least {least}" if config.width < least else None


@takes(TrainICL)
def train_icl(options: TrainICL) -> Result:
    """Trains an in-context learner in the folder `out`, or resumes the run that is there."""
    return fit_job(InContextJob(options))


class InContextJob(Job):
    options: TrainICL
    metrics = ("error",)
    prefers_float32 = True

    def __init__(self, options: TrainICL) -> None:
        super().__init__(options)
        self.task, self.prompt = task_and_prompt(options)
        self.config, self.curriculum = model_and_curriculum(options, self.prompt)
        symmetric, name = self.curriculum.symmetric, options.preset
        stored = RunFolder(options.out).record.get("settings", {}).get("recipe", {})
        default = preset_training(name)[0] if name else tuned_recipe(self.prompt, symmetric, stored)
        self.recipe = self.with_flags(default)
        self.choices = {"symmetric": symmetric, "curriculum": self.curriculum.curriculum}
        self.files, self.held_out = _tables(options)

    @cached_property
    def identity(self) -> str | None:
        return self.task.identity() if self.task else self.prompt.task

    def settings(self) -> Result:
        data = {
            "task": self.identity,
            "data": fingerprint(self.files),
            "encoding": self.options.encoding,
        }
        # The choices are stored as part of the syllabus.
        common = {name: one for name, one in super().settings().items() if name not in self.choices}
        return data | common | {"syllabus": to_plain(self.curriculum)}

    def largest(self) -> tuple[ModelConfig, int]:
        loops, window = Curriculum(self.curriculum, self.prompt).deepest()
        return with_last_loop(self.config, loops, window), self.config.context

    def check(self) -> None:
        dims, examples, encoding = self.prompt.dims, self.prompt.examples, self.options.encoding
        self.splits = [
            read_split(path, dims, examples, encoding) for path in self.files + self.held_out
        ]

    def prepare(self, run: RunFolder) -> Result:
        return {"held_out": [str(path.resolve()) for path in self.held_out]}

    def objective(self) -> InContext:
        model, source = Learner(self.config), self.task or Tables(self.splits[: len(self.files)])
        return InContext(model, source, self.curriculum, self.recipe.batch_size, self.options.seed)

    def describe(self) -> str:
        size = f"{cost(self.config).parameters:,} parameters"
        size += ", symmetric" if self.curriculum.symmetric else ""
        data = self.task.name if self.task else f"{len(self.files)} tables"
        width, dims = self.config.width, self.prompt.dims
        return f"Training at width {width} ({size}) on {data} in {dims} dimensions"

    def result(self, run: RunFolder, objective: InContext, at: Position) -> Result:
        if short := objective.curriculum.shortfall():
            log.warning(
                "The budget ended the curriculum at %s. Train for longer, or with another "
                "--curriculum or fewer --curriculum-steps.",
                ", ".join(short),
            )
        return super().result(run, objective, at)


def _tables(options: TrainICL) -> tuple[list[Path], list[Path]]:
    """Those to train on, and the one held out, if any."""
    files = find_tables(options.data)
    if options.hold_out is None:
        return files, []
    name = Path(options.hold_out).name
    held_out = [path for path in files if name in (path.name, table_name(path))]
    require(held_out, f"no table is named {name!r}; {suggest(name, map(table_name, files))}")
    require(len(held_out) < len(files), "no table is left to train on; give more in --data")
    return [path for path in files if path not in held_out], held_out
