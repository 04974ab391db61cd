"""From a layout or a preset, and a user's overrides, to a model's config."""

from dataclasses import replace
from typing import Any, TypeVar

from loopfold.config.layout import parse_layout
from loopfold.config.model import ModelConfig
from loopfold.config.options import ModelOptions
from loopfold.config.parts import (
    MLP,
    Attention,
    Convolution,
    Heads,
    SigmaMoE,
    StageConfig,
    SwitchHead,
)
from loopfold.config.presets import preset
from loopfold.config.sizing import CPU_CONTEXT
from loopfold.errors import flag, require

DEFAULT_VOCABULARY = 4096

_NEEDS = {
    "e": "experts ff_active expert_width attention_experts attention_active expert_dropout",
    "x": "loop_order window min_loops",
    "/": "pool",
}

T = TypeVar("T")


def override(config: T, **values: Any) -> T:
    """`replace`, for the values that are not None."""
    given = {name: value for name, value in values.items() if value is not None}
    return replace(config, **given)  # type: ignore[type-var]


def mark_needed_by(option: str) -> str:
    """In a layout, for the option to mean anything. Most need none."""
    return next((mark for mark, names in _NEEDS.items() if option in names.split()), "")


def from_layout(layout: str, options: ModelOptions, width: int, vocab_size: int) -> ModelConfig:
    stages = tuple(
        StageConfig(attention=SwitchHead(), feed_forward=SigmaMoE())
        if shape.experts
        else StageConfig(attention=Attention(), feed_forward=MLP())
        for shape in parse_layout(layout)
    )
    if options.outer == "convolution":
        require(len(stages) > 1, f"--outer would leave {layout!r} no attention; write more stages")
        outer = {0, len(stages) - 1} if len(stages) > 2 else {0}
        stages = tuple(
            replace(stage, attention=Convolution()) if index in outer else stage
            for index, stage in enumerate(stages)
        )
    return ModelConfig(
        layout=layout,
        width=width,
        vocab_size=vocab_size,
        context=CPU_CONTEXT if options.context is None else options.context,
        stages=override_stages(layout, stages, options),
        final_norm=override(stages[0].norm, kind=options.norm),
    )


def from_preset(name: str, options: ModelOptions, vocab_size: int | None) -> ModelConfig:
    config = preset(name)
    require(
        options.width in (None, config.width),
        f"the preset {name} has width {config.width}; for another, give its layout {config.layout}",
    )
    require(
        config.prompt is None or (vocab_size, options.context) == (None, None),
        f"the preset {name} reads examples and not text; train it with train icl",
    )
    require(options.outer is None, f"--outer is for a layout; the preset's is {config.layout}")
    return override(
        config,
        vocab_size=vocab_size,
        context=options.context,
        stages=override_stages(config.layout, config.stages, options),
        final_norm=config.final_norm and override(config.final_norm, kind=options.norm),
    )


def override_stages(
    layout: str, stages: tuple[StageConfig, ...], options: ModelOptions
) -> tuple[StageConfig, ...]:
    shapes = parse_layout(layout)
    for mark, names in _NEEDS.items():
        for name in names.split():
            require(
                getattr(options, name) is None or any(mark in str(shape) for shape in shapes),
                f"{flag(name)} needs a stage with {mark}, and {layout!r} has none",
            )
    has_loop = any(shape.looped for shape in shapes)
    return tuple(
        _override_stage(stage, options, takes_loop=shape.looped or not has_loop)
        for stage, shape in zip(stages, shapes, strict=True)
    )


def _override_stage(stage: StageConfig, options: ModelOptions, takes_loop: bool) -> StageConfig:
    attention, feed_forward, loop = stage.attention, stage.feed_forward, stage.loop
    if isinstance(attention, SwitchHead):
        attention = override(
            attention,
            heads=options.heads,
            experts=options.attention_experts,
            active=options.attention_active,
            expert_dropout=options.expert_dropout,
        )
    elif isinstance(attention, Attention):
        attention = override(attention, heads=options.heads, key_heads=options.heads)
    elif isinstance(attention, Heads):
        attention = override(attention, heads=options.heads)
    if isinstance(feed_forward, SigmaMoE):
        feed_forward = override(
            feed_forward,
            experts=options.experts,
            active=options.ff_active,
            hidden=options.expert_width,
            expert_dropout=options.expert_dropout,
        )
    if takes_loop:
        # A preset's "none" is derived again, now that there may be a window.
        loop = override(
            replace(loop, inject=None) if loop.inject == "none" else loop,
            inject=options.inject,
            order=options.loop_order,
            window=options.window,
            min_loops=options.min_loops,
        )
    return override(
        stage,
        attention=attention,
        feed_forward=feed_forward,
        norm=override(stage.norm, kind=options.norm, placement=options.norm_placement),
        loop=loop,
        pool=options.pool,
        dropout=options.dropout,
    )
