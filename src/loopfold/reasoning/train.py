"""`loopfold train reasoning` trains a reasoner on a task or on files of problems."""

import math
from dataclasses import replace
from itertools import chain, groupby

import torch

from loopfold.command import takes
from loopfold.config.attention import StickBreaking
from loopfold.config.encoder import EncoderConfig
from loopfold.config.model import DigitPositions, ModelConfig
from loopfold.config.overrides import from_layout, override_model
from loopfold.config.records import override
from loopfold.config.stage import StageConfig
from loopfold.data.sources import find_files, fingerprint
from loopfold.errors import require
from loopfold.reasoning.model import Reasoner, split
from loopfold.reasoning.objective import ReasoningObjective
from loopfold.reasoning.options import HEADS, RECIPE, WIDTH, TrainReasoning
from loopfold.reasoning.sources import (
    FileSource,
    TaskGenerator,
    TaskSource,
    read_problems,
    write_split,
)
from loopfold.reasoning.tasks import TASKS, TaskTraits
from loopfold.report.result import RunResult
from loopfold.training.distributed.group import world
from loopfold.training.fit import open_run, outcome
from loopfold.training.setup import (
    Setup,
    identity_of,
    recipe_for,
)

PLACES_PER_DIGIT = 3  # of the longest number in training, so three times as long a one has places


Source = TaskSource | FileSource


@takes(TrainReasoning)
def train_reasoning(options: TrainReasoning) -> RunResult:
    """Trains a reasoner in the folder `out`, or resumes the run that is there.

    The result has the run's sizes, and the best model's held-out `accuracy` and `error`.
    """
    setup, source = reasoning_setup(options)
    with open_run(setup, options.budget()) as run:
        if run.result:
            return run.result
        micro_batch = setup.micro_batch()
        if isinstance(source, FileSource):
            world().on_rank_zero(lambda: write_split(run.path, source.sample, source.valid))

        torch.manual_seed(options.seed)
        model = Reasoner(setup.config)
        objective = ReasoningObjective(model, source, setup.recipe.batch_size, options.seed)
        require(objective.held_out, "the task has too few problems to test on; raise --max-length")
        for problem in chain(*objective.held_out.values()):  # an unknown symbol is refused now
            model.encode(problem)

        at = run.fit(objective, setup, options.budget(), micro_batch, _title(setup, source))
        return run.finish(outcome(objective, at, ("error", "accuracy", "longer_accuracy")))


def reasoning_setup(options: TrainReasoning) -> tuple[Setup, Source]:
    """Returns the model and the recipe of a run, and where its problems come from."""
    source: Source
    if options.task is None:
        rows = read_problems(options.data, options.encoding)
        valid = read_problems(options.valid, options.encoding)
        source, traits = FileSource(rows, valid, options.symbols), TASKS["parity"]
    else:
        task = TaskGenerator(options.task)
        max_length = options.max_length or task.traits.max_length
        source, traits = TaskSource(task, max_length, options.symbols), task.traits
    config, recipe = _config(options, source, traits), recipe_for(options, RECIPE)
    data = {
        "task": source.identity,
        "data": fingerprint(find_files(options.data)),
        "valid": fingerprint(find_files(options.valid)),
        "encoding": options.encoding,
    }
    return Setup(options, config, recipe, data | identity_of(options, config, recipe)), source


def _title(setup: Setup, source: Source) -> str:
    problems = source.format
    data = problems.task or f"{len(source.sample):,} problems"
    symbols = " ".join(symbol.replace(" ", "␣") for symbol in problems.symbols[:40])
    symbols += " …" if len(problems.symbols) > 40 else ""
    return (
        f"Training {setup.model_name} on {data} up to length {problems.max_length}, whose "
        f"symbols are the {problems.unit} {symbols}"
    )


def _config(given: TrainReasoning, source: Source, traits: TaskTraits) -> ModelConfig:
    """Returns the model that suits the problems. Flags override the task's `traits`."""
    problems = source.format
    traits = traits._replace(
        **{
            name: getattr(given, name)
            for name in ("two_sided", "digit_positions", "nested")
            if getattr(given, name) is not None
        }
    )
    layout = given.layout or f"1x{math.ceil(traits.passes_per_length * problems.max_length)}"
    gated = traits.nested if given.copy_gate is None else given.copy_gate
    injects = "x" in layout.lower() and not gated
    options = replace(
        given,
        copy_gate=gated,
        attention=given.attention or "stick-breaking",
        heads=given.heads or (None if given.attention == "convolution" else HEADS),
        inject=given.inject or ("add" if injects else None),
    )
    config = from_layout(layout, options, given.width or WIDTH, problems.vocab_size)
    stages = tuple(
        replace(stage, loop=replace(stage.loop, norm=shape.looped and not gated))
        for stage, shape in zip(config.stages, config.shapes, strict=True)
    )
    if traits.two_sided and traits.digit_positions:
        stages = tuple(map(_with_matching_heads, stages))
    prompt = max(len(split(one.prompt, problems.unit)) for one in source.sample)
    both_ways = EncoderConfig(separate_cls=False, query_only=False)
    config = override(
        config,
        problems=replace(problems, nested=traits.nested),
        tied_head=traits.nested,
        stages=stages,
        context=traits.two_sided + prompt + problems.room(prompt),
        encoder=both_ways if traits.two_sided else None,
        digit_positions=_digit_positions(source, traits) if traits.digit_positions else None,
    )
    config = override_model(config, given.overrides)
    require(
        not any(stage.loop.is_drawn or stage.loop.order != "abcabc" for stage in config.stages),
        "a reasoner's loops follow its problems, so they take no draw and no other order",
    )
    return config


def _digit_positions(source: Source, traits: TaskTraits) -> DigitPositions:
    """Returns the places of digits. Blanks count too, so an answer's places match its prompt's."""
    problems = source.format
    digits = [n for n, symbol in enumerate(problems.symbols) if symbol.isdecimal()]
    require(digits, "--digit-positions needs symbols that are digits, and there are none")
    prompts = (split(one.prompt, problems.unit) for one in source.sample)
    runs = (run for prompt in prompts for run in groupby(prompt, str.isdecimal))
    longest = max((len(list(run)) for is_number, run in runs if is_number), default=1)
    return DigitPositions(
        tokens=(*digits, problems.blank),
        places=PLACES_PER_DIGIT * longest,
        most_offset=0,
        shuffled=True,
        from_end=traits.two_sided,
    )


def _with_matching_heads(stage: StageConfig) -> StageConfig:
    """Starts half of the heads on states like their own, and the others on the neighbours."""
    if not isinstance(part := stage.attention, StickBreaking):
        return stage
    return replace(stage, attention=replace(part, matching_heads=part.shape[0] // 2))
