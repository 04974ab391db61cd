"""From the options of `train icl` to a learner's config and its curriculum."""

from dataclasses import fields, replace

from loopfold.config.layout import parse_layout
from loopfold.config.model import ModelConfig
from loopfold.config.presets import preset
from loopfold.config.presets.looped import (
    PAPER_DIMS,
    TABLES,
    ends_in_loop,
    paper_learner,
    paper_task,
)
from loopfold.config.prompt import Prompt
from loopfold.config.records import override
from loopfold.config.settings import set_in_model
from loopfold.errors import LoopfoldError, flag, require, require_range
from loopfold.icl.config import PAPER_CURRICULUM, SPARE_IN_STREAM, CurriculumConfig, tuned_learner
from loopfold.icl.functions import FunctionTask, find_task, is_built_in
from loopfold.icl.options import TrainICL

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
