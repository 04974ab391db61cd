"""From a layout or a preset, and the model options, to a model's config."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from loopfold.config.attention import HEAD_SIZE, Convolution, SwitchHead, Window
from loopfold.config.layout import parse_layout
from loopfold.config.model import ModelConfig
from loopfold.config.options import option
from loopfold.config.parts import SOFTMAX, AttentionPart, FeedForwardPart, part_named
from loopfold.config.presets import preset
from loopfold.config.records import override
from loopfold.config.settings import SetOptions, set_in_stages
from loopfold.config.sizing import CPU_CONTEXT
from loopfold.config.stage import (
    CopyGate,
    HaltingGate,
    Injection,
    Loop,
    LoopOrder,
    Norm,
    NormKind,
    Placement,
    Pooling,
    StageConfig,
)
from loopfold.errors import flag, require

DEFAULT_VOCABULARY = 4096
_NEEDS = {  # by a layout's mark, the options that mean nothing without it
    "e": "experts ff_active expert_width attention_experts attention_active expert_dropout",
    "x": "loop_order window min_loops halting_gate",
    "/": "pool",
}
_OF_PARTS = "heads", *_NEEDS["e"].split()


class ModelOptions(SetOptions):
    """Each one that is given overrides the default, or the preset, in every stage that it fits."""

    group = "model"

    width: int | None = option("Of the residual stream.", unset="by the layout and the budget")
    context: int | None = option("Tokens in a sequence.", unset=f"{CPU_CONTEXT}; more on a GPU")
    heads: int | None = option("Attention heads.", unset=f"the width / {HEAD_SIZE}")
    attention: str | None = option(
        "softmax, dense, window, stick-breaking, convolution or a plugin's kind. Only softmax has "
        "experts, in a stage with e.",
        unset=SOFTMAX,
    )
    feed_forward: str | None = option(
        "mlp, sigma-moe, softmax-moe or a plugin's kind.",
        unset="sigma-moe in a stage with e, or else mlp",
    )
    span: int | None = option("States that a window or a convolution reads.", unset=Window.span)
    copy_gate: bool | None = option("Let each block leave a state as it was.")
    experts: int | None = option("Feed-forward experts in a block.", unset="8 × those active")
    ff_active: int | None = option(
        "Of those, how many a token uses.", unset="enough for twice the width"
    )
    expert_width: int | None = option("The hidden width of each.", unset="the width, up to 128")
    attention_experts: int | None = option("For each head.", unset=SwitchHead.experts)
    attention_active: int | None = option(
        "Of those, how many a token uses.", unset=SwitchHead.active
    )
    expert_dropout: float | None = option("The chance that an expert is barred from a token.")
    dropout: float | None = option("On what each sublayer adds to the residual stream.")
    norm: NormKind | None = option("", unset=Norm.kind)
    norm_placement: Placement | None = option("", unset="peri with experts, or else pre")
    outer: Literal["attention", "convolution"] | None = option(
        "A convolution replaces attention in the first stage, and in the last of three or more."
    )
    pool: Pooling | None = option("How folds pool and unpool.", unset=StageConfig.pool)
    inject: Injection | None = option(
        "How a stage's input enters each pass.", unset="add with --window or --min-loops"
    )
    loop_order: LoopOrder | None = option("", unset=Loop.order)
    window: int | None = option("The last passes, which keep gradients.", unset="all")
    min_loops: int | None = option("Draw each step's loop count from here to the written count.")
    halting_gate: bool | None = option("Learn when to leave the last stage's loop.")


def mark_needed_by(name: str) -> str:
    """The mark that a layout must have for this option to mean anything. Most need none."""
    return next((mark for mark, names in _NEEDS.items() if name in names.split()), "")


def from_layout(layout: str, options: ModelOptions, width: int, vocab_size: int) -> ModelConfig:
    first = StageConfig(
        attention=_part(options, "attention", AttentionPart),
        feed_forward=_part(options, "feed_forward", FeedForwardPart),
        copy_gate=CopyGate() if options.copy_gate else None,
    )
    stages = [first.with_default_parts(shape.experts) for shape in parse_layout(layout)]
    if options.outer == "convolution":
        require(len(stages) > 1, f"--outer would leave {layout!r} no attention; write more stages")
        for index in (0, -1) if len(stages) > 2 else (0,):
            stages[index] = replace(stages[index], attention=Convolution())
    return ModelConfig(
        layout=layout,
        width=width,
        vocab_size=vocab_size,
        context=CPU_CONTEXT if options.context is None else options.context,
        stages=override_stages(layout, stages, options),
        final_norm=override(Norm(), kind=options.norm),
    )


def _part(options: ModelOptions, name: str, base: type) -> Any:
    kind = getattr(options, name)
    if kind is None or (name, kind) == ("attention", SOFTMAX):
        return None
    cls = part_named(kind)
    require(issubclass(cls, base), f"{kind} is not a kind for {flag(name)}")
    return cls()


def from_preset(name: str, options: ModelOptions, vocab_size: int | None) -> ModelConfig:
    config = preset(name)
    require(
        config.vocab_size or (vocab_size, options.context) == (None, None),
        f"the preset {name} reads examples and not text; train it with train icl",
    )
    return from_config(config, options, vocab_size, f"the preset {name}")


def from_config(
    config: ModelConfig, options: ModelOptions, vocab_size: int | None, name: str = "the config"
) -> ModelConfig:
    require(
        options.width in (None, config.width),
        f"{name} has width {config.width}; for another, give its layout {config.layout}",
    )
    for field in ("outer", "attention", "feed_forward", "copy_gate"):
        require(
            getattr(options, field) is None,
            f"{flag(field)} is for a layout, and {name} has its own, {config.layout}",
        )
    return override(
        config,
        vocab_size=vocab_size,
        context=options.context,
        stages=override_stages(config.layout, config.stages, options),
        final_norm=config.final_norm and override(config.final_norm, kind=options.norm),
    )


def override_stages(
    layout: str, stages: Sequence[StageConfig], options: ModelOptions
) -> tuple[StageConfig, ...]:
    shapes = parse_layout(layout)
    for mark, names in _NEEDS.items():
        for name in names.split():
            require(
                getattr(options, name) is None or any(mark in str(shape) for shape in shapes),
                f"{flag(name)} needs a stage with {mark}, and {layout!r} has none",
            )
    # Before the sizes are resolved, so that those left open follow from what is set.
    stages = set_in_stages(layout, stages, options.settings)
    honoured = {name for stage in stages for part in stage.parts for name in part.flags.values()}
    has_chosen_kinds = options.attention or options.feed_forward or options.set
    kinds = " or ".join(dict.fromkeys(part.kind for stage in stages for part in stage.parts))
    for name in ("span", *_OF_PARTS) if has_chosen_kinds else ("span",):
        require(
            getattr(options, name) is None or name in honoured,
            f"a part of the kind {kinds} takes no {flag(name)}",
        )
    has_loop = any(shape.looped for shape in shapes)
    *earlier, last = (
        _override_stage(stage, options, takes_loop=shape.looped or not has_loop)
        for stage, shape in zip(stages, shapes, strict=True)
    )
    gate = HaltingGate() if options.halting_gate else None
    return *earlier, replace(last, loop=override(last.loop, gate=gate))


def _override_stage(stage: StageConfig, options: ModelOptions, takes_loop: bool) -> StageConfig:
    attention, feed_forward = (
        override(part, **{field: getattr(options, name) for field, name in part.flags.items()})
        for part in stage.parts
    )
    # A preset's "none" is derived again, now that there may be a window.
    loop = replace(stage.loop, inject=None) if stage.loop.inject == "none" else stage.loop
    given = {name: getattr(options, name) for name in ("inject", "window", "min_loops")}
    return override(
        stage,
        attention=attention,
        feed_forward=feed_forward,
        norm=override(stage.norm, kind=options.norm, placement=options.norm_placement),
        loop=override(loop, order=options.loop_order, **given) if takes_loop else None,
        pool=options.pool,
        dropout=options.dropout,
    )
