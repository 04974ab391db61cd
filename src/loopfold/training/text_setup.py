"""The sizes and the recipe of a model that trains on text, as `train lm`, mlm and electra share.

A default depends on the budget, the device and the amount of text. A run that resumes keeps the
sizes that it has stored, so that it can go on with a longer budget or on another machine.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from loopfold.config import sizing
from loopfold.config.model import MAX_WIDTH, ModelConfig
from loopfold.config.overrides import from_config, from_layout, from_preset
from loopfold.config.presets import preset_training
from loopfold.config.recipe import Recipe
from loopfold.data.text.store import Mixture
from loopfold.errors import require_range
from loopfold.training.distributed.group import world
from loopfold.training.options import TextRunOptions
from loopfold.training.setup import Setup, Stored, hardware_for, identity_of, recipe_for

OptionsT = TypeVar("OptionsT", bound=TextRunOptions)


def with_defaults(options: OptionsT, stored: Stored, context: int, **defaults: Any) -> OptionsT:
    """Fills in the model options that are not given. A preset or a config needs none."""
    if options.preset is not None or options.config is not None:
        return options
    defaults["context"] = stored.config.context if stored.config else context
    return replace(options, **{n: v for n, v in defaults.items() if getattr(options, n) is None})


def config_of(
    options: TextRunOptions, stored: Stored, vocabulary: tuple[int, int] | None
) -> ModelConfig:
    """Returns the model of the options' preset, config or layout.

    `vocabulary` is the tokenizer's size and its end token, or None while there is no tokenizer.
    """
    old = stored.config
    size, end = vocabulary or ((max(1, old.vocab_size), old.end_token) if old else (1, None))
    if options.preset is not None:
        config = from_preset(options.preset, options, size)
    elif options.config is not None:
        config = from_config(options.config, options, size)
    else:
        assert options.layout is not None and options.width is not None
        config = from_layout(options.layout, options, options.width, size)
    return replace(config, end_token=end)


def text_setup(
    options: TextRunOptions,
    config: ModelConfig,
    stored: Stored,
    default: Recipe,
    length: int | None = None,
    rate: float | None = None,
    **choices: Any,
) -> Setup:
    """Returns the setup of a model on text, with a recipe that suits it.

    Flags override the stored recipe, which overrides a preset's, which overrides `default` as it
    is scaled for the device. `length` and `rate` replace the model's context and that scaled rate.
    """
    if stored.recipe:
        default = stored.recipe
    elif options.preset is not None:
        default = preset_training(options.preset)[0]
    else:
        speed, tokens = hardware_for(options).speed(), length or config.context
        rows = sizing.derive_batch_size(default, speed, options.budget(), tokens, world().size)
        rate = rate or sizing.derive_rate(default, speed, config.width)
        default = replace(default, batch_size=rows, learning_rate=rate)
    recipe = recipe_for(options, default)
    options = replace(options, batch_size=recipe.batch_size, learning_rate=recipe.learning_rate)
    identity = choices | identity_of(options, config, recipe)
    return Setup(options, config, recipe, identity, choices, length)


def widest_setup(
    setup_at: Callable[[int], Setup],
    options: TextRunOptions,
    stored: Stored,
    mixture: Mixture | None,
    threads: int | None,
) -> Setup:
    """Returns the setup at the given or stored width, or else the widest that the budget trains.

    Before the text is tokenised, `mixture` is None and a width that is not given is the smallest.
    """
    if options.preset is None and options.config is None:
        require_range("width", options.width, 2, MAX_WIDTH)
    given = stored.config or options.config
    width = options.width or (given and given.width)
    setup = setup_at(width or sizing.WIDTHS[0])
    if width or mixture is None:
        return setup
    width = sizing.derive_width(
        lambda width: setup_at(width).config,
        options.budget(),
        setup.recipe.batch_size,
        mixture.train_tokens,
        hardware_for(options).speed(threads),
        world().size,
    )
    return setup_at(world().broadcast(width))


def title_of(setup: Setup, mixture: Mixture) -> str:
    """Returns the first line of a run's progress."""
    step = f"{setup.recipe.batch_size} sequences of {setup.length or setup.config.context}"
    return f"Training {setup.model_name} on {mixture.train_tokens:,} tokens, {step} at a step"
