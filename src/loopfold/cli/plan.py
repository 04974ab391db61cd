"""`loopfold plan`, which shows what a model would cost without building it."""

import logging
import math
from dataclasses import replace
from functools import partial

from loopfold.cli.options import PLAN_WIDTH, Plan
from loopfold.command import takes
from loopfold.config import sizing
from loopfold.config.cost import Footprint, cost
from loopfold.config.encoder import EncoderConfig
from loopfold.config.kinds import MAX_VOCABULARY
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result
from loopfold.config.overrides import (
    DEFAULT_VOCABULARY,
    from_layout,
    from_preset,
    override_model,
    override_recipe,
)
from loopfold.config.presets import names_preset, preset_training
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.records import override
from loopfold.config.schedule import Visit, schedule
from loopfold.config.sizing import KNOWN_GPUS, Speed, known_gpu
from loopfold.errors import LoopfoldError, require, require_range
from loopfold.report.text import diagram

log = logging.getLogger(__name__)


@takes(Plan)
def plan(options: Plan) -> Result:
    """Returns a model's diagram, parameters, MACs and cache size, and what training it needs."""
    is_fitted = (options.device, options.minutes, options.steps) != (None, None, None)
    speed = _speed(options.device or "auto") if is_fitted else None
    if names_preset(options.layout):
        require(not is_fitted, "a preset is the same for any --device and budget; leave them out")
        config = from_preset(options.layout, options, options.vocab_size)
        recipe, _ = preset_training(options.layout)
    elif speed:
        require(not options.encoder, "--device and a budget show the defaults of train lm alone")
        config, recipe = _fitted(options, speed)
    else:
        config, recipe = _from_layout(options, PLAN_WIDTH), Recipe()
    if options.encoder and config.encoder is None:
        config = replace(config, encoder=EncoderConfig())
    config, recipe = (
        override_model(config, options.overrides),
        override_recipe(recipe, options.overrides),
    )
    if config.shapes[-1].stride > 1 and config.encoder is None:
        log.warning(
            "A language model must end at stride 1, as %s-1 does. For an encoder add --encoder.",
            config.layout,
        )
    counted = cost(config, options.loops, options.recompute)
    recipe = override(recipe, batch_size=options.batch_size, optimizer=options.optimizer)
    rows = recipe.batch_per_rank(options.processes)
    at_once = min(options.micro_batch or rows, rows)
    activations = at_once * config.context * counted.activation_bytes_per_token
    footprint = Footprint(config, recipe.optimizer, options.processes, options.shard)
    micro_batches = -(-rows // at_once)
    return {
        "diagram": diagram(config, options.loops),
        "layout": config.layout,
        "width": config.width,
        "vocab_size": config.vocab_size,
        "context": config.context,
        "block_visits": sum(isinstance(step, Visit) for step in schedule(config, options.loops)),
        "parameters": counted.parameters,
        "macs_per_token": counted.macs_per_token,
        "cache_bytes_per_token": counted.cache_bytes_per_token,
        "batch_size": recipe.batch_size,
        "learning_rate": recipe.learning_rate,
        "training_bytes_per_process": footprint.peak_bytes(activations, micro_batches),
        "sent_bytes_per_step": footprint.sent_bytes(micro_batches),
    }


def _from_layout(options: Plan, width: int) -> ModelConfig:
    """Returns the layout's model, with `width` unless the options give one."""
    width = width if options.width is None else options.width
    vocabulary = DEFAULT_VOCABULARY if options.vocab_size is None else options.vocab_size
    require_range("vocab_size", vocabulary, 1, MAX_VOCABULARY)
    return from_layout(options.layout, options, width, vocabulary)


def _fitted(options: Plan, speed: Speed) -> tuple[ModelConfig, Recipe]:
    """Returns the model and the recipe that `train lm` would choose, if it had enough text."""
    require_range("steps", options.steps, 1)
    default = sizing.DEFAULT_MINUTES if options.steps is None else None
    budget = Budget(
        steps=options.steps, minutes=default if options.minutes is None else options.minutes
    )
    recipe, processes = Recipe(), options.processes
    if options.context is None:
        options = replace(options, context=sizing.derive_context(speed, budget))
    context = _from_layout(options, PLAN_WIDTH).context
    rows = options.batch_size or sizing.derive_batch_size(recipe, speed, budget, context, processes)
    build = partial(_from_layout, options)
    config = build(sizing.derive_width(build, budget, rows, math.inf, speed, processes))
    rate = sizing.derive_rate(recipe, speed, config.width)
    return config, replace(recipe, batch_size=rows, learning_rate=rate)


def _speed(device: str) -> Speed:
    if known_gpu(device):
        return Speed.of("cuda", threads=1, name=device)
    from loopfold.hardware import Hardware  # only here does a plan need torch

    try:
        return Hardware.choose(device).speed()
    except LoopfoldError as error:
        raise LoopfoldError(f"{error}, or name a GPU: {', '.join(KNOWN_GPUS)}") from None
