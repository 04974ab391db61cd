"""Chooses a reasoner's model and recipe from its problems. Flags override each choice."""

import math
from dataclasses import replace
from itertools import groupby
from typing import get_args

from loopfold.config.attention import Grid, Line, StickBreaking, box_of
from loopfold.config.encoder import EncoderConfig
from loopfold.config.feed_forward import MLP
from loopfold.config.model import DigitPositions, ModelConfig
from loopfold.config.overrides import from_layout, override_model
from loopfold.config.recipe import Recipe
from loopfold.config.records import override
from loopfold.config.stage import StageConfig, parse_layout
from loopfold.errors import require
from loopfold.reasoning.options import HEADS, RECIPE, TrainReasoning
from loopfold.reasoning.sources import Source
from loopfold.reasoning.tasks import TaskTraits

PLACES_PER_DIGIT = 3  # of the longest number in training, so three times as long a one has places
PASSES_A_STEP = 6  # for aligned answers
WIDTH, NARROW_WIDTH, WIDTH_A_SYMBOL = 64, 32, 4
INPUT_SIZE = 0.35  # against the state's 1, so that the input added to each pass leaves most of it
CELLS_A_STEP, FEWEST_ROWS, MOST_ROWS = 2048, 8, 48
ALIGNED_RECIPE = replace(RECIPE, betas=(0.9, 0.95), decay_share=0.6)


def with_flags(traits: TaskTraits, given: TrainReasoning) -> TaskTraits:
    """Returns a task's traits as the flags change them."""
    names = "two_sided", "digit_positions", "nested", "lines"
    flags = {name: getattr(given, name) for name in names}
    return traits._replace(**{name: value for name, value in flags.items() if value is not None})


def needs_blanks(given: TrainReasoning, traits: TaskTraits) -> bool:
    """Returns whether the options ask for a part that only a model of short answers has."""
    has_gate = given.halting_gate or given.halting or given.copy_gate
    replaces_state = given.inject not in (None, "add", "linear") and "x" in (given.layout or "x")
    replaces_state = replaces_state or bool(given.loop_part)
    scores_passes = any(path[-1] in ("pass_loss", "gate", "part") for path in given.overrides)
    return bool(
        traits.nested or traits.digit_positions or has_gate or replaces_state or scores_passes
    )


def default_recipe(source: Source) -> Recipe:
    if not source.notation.aligned:
        return RECIPE
    rows = CELLS_A_STEP // len(source.notation.split(source.largest.prompt))
    return replace(ALIGNED_RECIPE, batch_size=min(max(rows // 8 * 8, FEWEST_ROWS), MOST_ROWS))


def model_for(given: TrainReasoning, source: Source, traits: TaskTraits) -> ModelConfig:
    """Returns the model that suits the problems, whose `traits` have the flags applied."""
    problems, size = source.format, len(source.notation.split(source.largest.prompt))
    passes = math.ceil(traits.passes_per_length * problems.max_length)
    layout = given.layout or f"1x{PASSES_A_STEP if problems.aligned else passes}"
    two_sided = traits.two_sided or (problems.aligned and given.two_sided is None)
    is_flat = all(shape.stride == 1 for shape in parse_layout(layout))
    is_near = problems.aligned and two_sided and is_flat
    gated = traits.nested if given.copy_gate is None else given.copy_gate
    options = replace(
        given,
        copy_gate=gated,
        attention=given.attention or ("grid" if is_near else "stick-breaking"),
        heads=given.heads or (None if given.attention == "convolution" else HEADS),
        inject=given.inject or ("add" if "x" in layout.lower() and not gated else None),
    )
    width = given.width or _width(source, traits, options.attention == "grid")
    require(two_sided or options.attention != "grid", "--attention grid needs --two-sided")
    require(
        not traits.lines or (problems.is_grid and options.attention == "grid"),
        "--lines needs grids with aligned answers, and attention on a grid",
    )
    config = from_layout(layout, options, width, problems.vocab_size)
    stages = tuple(
        _for_grids(
            replace(stage, loop=replace(stage.loop, norm=shape.looped and not gated)),
            source,
            traits,
            width,
        )
        for stage, shape in zip(config.stages, config.shapes, strict=True)
    )
    if two_sided and traits.digit_positions:
        stages = tuple(map(_with_matching_heads, stages))
    config = override(
        config,
        problems=replace(problems, nested=traits.nested),
        tied_head=traits.nested,
        embed_scale=INPUT_SIZE * width**0.5 if problems.aligned else None,
        stages=stages,
        context=size if problems.aligned else two_sided + size + problems.room(size),
        encoder=EncoderConfig(separate_cls=False, query_only=False) if two_sided else None,
        digit_positions=_digit_positions(source, traits) if traits.digit_positions else None,
    )
    config = override_model(config, given.overrides)
    require(
        not any(stage.loop.is_drawn or stage.loop.order != "abcabc" for stage in config.stages),
        "a reasoner's loops follow its problems, so they take no draw and no other order",
    )
    require(
        not problems.aligned or config.last_loop is None or config.can_go_on,
        "aligned answers need the injection add or linear in the last loop; or give --no-aligned",
    )
    return config


def _width(source: Source, traits: TaskTraits, is_near: bool) -> int:
    """Returns the default width. A rule among neighbours is learnt soonest by a narrow model."""
    is_simple = WIDTH_A_SYMBOL * len(source.format.symbols) <= NARROW_WIDTH
    return NARROW_WIDTH if is_near and is_simple and not traits.lines else WIDTH


def _for_grids(stage: StageConfig, source: Source, traits: TaskTraits, width: int) -> StageConfig:
    """Fits attention on a grid to the problems' axes, and gives it any heads for lines."""
    if not isinstance(part := stage.attention, Grid):
        return stage
    has_boxes = min(box_of(source.notation.shape(source.largest.prompt)[1])) > 1
    lines = get_args(Line)[: 2 + has_boxes] if traits.lines else ()
    part = replace(part, axes=1 + source.notation.is_grid, lines=lines)
    if isinstance(stage.feed_forward, MLP):
        stage = replace(stage, feed_forward=replace(stage.feed_forward, hidden=2 * width))
    return replace(stage, attention=part)


def _digit_positions(source: Source, traits: TaskTraits) -> DigitPositions:
    """Returns the places of digits. Blanks count too, so an answer's places match its prompt's."""
    problems = source.format
    digits = [n for n, symbol in enumerate(problems.symbols) if symbol.isdecimal()]
    require(digits, "--digit-positions needs symbols that are digits, and there are none")
    prompts = (source.notation.split(one.prompt) for one in source.sample)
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
