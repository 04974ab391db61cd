"""Makes a model's config from a layout or a preset, and the user's overrides of its defaults.

The common overrides have flags of their own, in `ModelOptions`. `--set PATH=VALUE` reaches every
other field of a config or a recipe.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from difflib import get_close_matches
from typing import Any, Literal, get_args, get_origin

from loopfold.config.attention import HEAD_SIZE, Convolution, SwitchHead, Window
from loopfold.config.model import ModelConfig, suits_fold
from loopfold.config.options import (
    Options,
    option,
)
from loopfold.config.parts import (
    SOFTMAX,
    AttentionPart,
    FeedForwardPart,
    HaltingPart,
    LoopPart,
    Part,
    Pooling,
    PoolPart,
    UnpoolPart,
    part_named,
)
from loopfold.config.presets import preset
from loopfold.config.recipe import Recipe
from loopfold.config.records import (
    Converted,
    choices_of,
    field_types,
    override,
    to_plain,
)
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
    StageConfig,
    parse_layout,
)
from loopfold.errors import LoopfoldError, flag, require

DEFAULT_VOCABULARY = 4096
MAX_DEPTH = 8  # of a --set path

_NEEDS = {  # by a layout's mark, the options that mean nothing without it
    "e": "experts ff_active expert_width attention_experts attention_active expert_dropout",
    "x": "loop_order window min_loops halting_gate halting loop_part",
    "/": "pool unpool",
}
_OF_PARTS = "heads", *_NEEDS["e"].split()
_HAVE_FLAGS = "layout", "width", "context", "vocab_size"
_FROM_THE_DATA = "prompt", "problems", "end_token"
_RECIPE_PATHS = [("recipe", name) for name in field_types(Recipe)]
_WORDS = {"true": True, "false": False, "none": None, "null": None}

Overrides = dict[tuple[str, ...], str]  # by path: the value as it was typed


class SetOptions(Options):
    set: Converted[Mapping[str, Any] | str | Sequence[str], Mapping[str, Any] | tuple[str, ...]] = (
        option(
            "Any field, as in loop.damping=0.3, stages.1.norm.kind=layer or recipe.epsilon=1e-6. "
            "Repeatable.",
            (),
            repeats=True,
        )
    )

    def check(self) -> None:
        super().check()
        if isinstance(self.set, Mapping):
            object.__setattr__(self, "set", tuple(_as_texts(self.set)))
        for first, *_ in self.overrides:
            require(first not in _HAVE_FLAGS, f"--set takes no {first}; give {flag(first)}")
            require(first not in _FROM_THE_DATA, f"--set takes no {first}, which the data decides")

    @property
    def overrides(self) -> Overrides:
        """The overrides that `--set` gives, by their paths."""
        overrides: Overrides = {}
        for text in self.set:
            name, _, value = (part.strip() for part in text.partition("="))
            path = tuple(name.replace("-", "_").split("."))
            require(
                value and all(path) and len(path) <= MAX_DEPTH,
                f"--set takes a path and a value, as in loop.damping=0.3, not {text!r:.80}",
            )
            require(path not in overrides, f"--set has {name} twice")
            overrides[path] = value
        return overrides


class ModelOptions(SetOptions):
    """Each one that is given overrides the default, or the preset, in every stage that it fits."""

    group = "model"

    width: int | None = option(
        "The width of the residual stream.", unset="by the layout and the budget"
    )
    context: int | None = option("Tokens in a sequence.", unset=f"{CPU_CONTEXT}; more on a GPU")
    heads: int | None = option("Attention heads.", unset=f"the width / {HEAD_SIZE}")
    attention: str | None = option(
        "softmax, dense, window, grid, stick-breaking, convolution or a plugin's kind. Only "
        "softmax has experts, in a stage with e.",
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
        "The feed-forward experts that a token uses.", unset="enough for twice the width"
    )
    expert_width: int | None = option(
        "The hidden width of each expert.", unset="the width, up to 128"
    )
    attention_experts: int | None = option(
        "Attention experts in each head.", unset=SwitchHead.experts
    )
    attention_active: int | None = option(
        "The attention experts that a token uses in each head.", unset=SwitchHead.active
    )
    expert_dropout: float | None = option("The chance that an expert is barred from a token.")
    dropout: float | None = option("The dropout on what each sublayer adds to the residual stream.")
    norm: NormKind | None = option("The kind of every norm.", unset=Norm.kind)
    norm_placement: Placement | None = option(
        "Where a block has its norms.", unset="peri with experts, or else pre"
    )
    outer: Literal["attention", "convolution"] | None = option(
        "A convolution replaces attention in the first stage, and in the last of three or more."
    )
    pool: str | None = option(
        "How folds pool and unpool: mean, max, linear or attention. Or a plugin's kind of pool.",
        unset=StageConfig.pool,
    )
    unpool: str | None = option("A plugin's kind of unpool.")
    inject: Injection | None = option(
        "How a stage's input enters each pass.", unset="add with --window or --min-loops"
    )
    loop_order: LoopOrder | None = option(
        "The order in which a loop visits its blocks.", unset=Loop.order
    )
    window: int | None = option("The last passes, which keep gradients.", unset="all")
    min_loops: int | None = option("Draw each step's loop count from here to the written count.")
    halting_gate: bool | None = option("Learn when to leave the last stage's loop.")
    halting: str | None = option("A plugin's kind of halting rule, for the last loop.")
    loop_part: str | None = option("A plugin's kind of loop part, for every loop.")


def mark_needed_by(name: str) -> str:
    """Returns the e, x or / that a layout needs for this option to mean anything, or ""."""
    return next((mark for mark, names in _NEEDS.items() if name in names.split()), "")


def from_layout(layout: str, options: ModelOptions, width: int, vocab_size: int) -> ModelConfig:
    """Returns the model of a layout, with the options' parts and sizes."""
    attention = None if options.attention == SOFTMAX else options.attention
    first = StageConfig(
        attention=_part(attention, AttentionPart, "--attention"),
        feed_forward=_part(options.feed_forward, FeedForwardPart, "--feed-forward"),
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


def _part(kind: str | None, base: type[Part], flag_name: str) -> Any:
    return None if kind is None else base.from_user(kind, flag_name)


def from_preset(name: str, options: ModelOptions, vocab_size: int | None) -> ModelConfig:
    """Returns a preset's model with the options applied."""
    config = preset(name)
    require(
        config.vocab_size or (vocab_size, options.context) == (None, None),
        f"the preset {name} reads examples and not text; train it with train icl",
    )
    return from_config(config, options, vocab_size, f"the preset {name}")


def from_config(
    config: ModelConfig, options: ModelOptions, vocab_size: int | None, name: str = "the config"
) -> ModelConfig:
    """Returns a whole config with the options applied. Messages call it `name`."""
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
    """Applies `--set` and then the flags to each stage, and refuses a flag that fits none."""
    shapes = parse_layout(layout)
    for mark, names in _NEEDS.items():
        for name in names.split():
            require(
                getattr(options, name) is None or any(mark in str(shape) for shape in shapes),
                f"{flag(name)} needs a stage with {mark}, and {layout!r} has none",
            )
    # Before the sizes are resolved, so that those left open follow from what is set.
    stages = _set_in_stages(layout, _with_own_parts(layout, stages, options), options.overrides)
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


def _with_own_parts(
    layout: str, stages: Sequence[StageConfig], options: ModelOptions
) -> list[StageConfig]:
    """Gives the loops and folds the plugins' parts that the flags name."""
    shapes, stages = parse_layout(layout), list(stages)
    require(not (options.halting and options.halting_gate), "give --halting or --halting-gate")
    loops = [index for index, shape in enumerate(shapes) if shape.looped]
    part = _part(options.loop_part, LoopPart, "--loop-part")
    for index in loops:
        gate = _part(options.halting, HaltingPart, "--halting") if index == loops[-1] else None
        stages[index] = replace(
            stages[index], loop=override(stages[index].loop, part=part, gate=gate)
        )
    own_pool = None if options.pool in get_args(Pooling) else options.pool
    for name, kind, base in (
        ("--pool", own_pool, PoolPart),
        ("--unpool", options.unpool, UnpoolPart),
    ):
        if fold := _part(kind, base, name):
            fitting = [index for index in range(len(shapes)) if suits_fold(fold, index, shapes)]
            require(fitting, f"{layout!r} has no fold for {name}")
            for index in fitting:
                stages[index] = replace(stages[index], pool=fold)
    return stages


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
        pool=options.pool
        if options.pool in get_args(Pooling) and isinstance(stage.pool, str)
        else None,
        dropout=options.dropout,
    )


def _as_texts(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yields a nested dict of overrides as PATH=VALUE."""
    for name, value in values.items():
        if isinstance(value := to_plain(value), Mapping) and value:
            yield from _as_texts(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            yield f"{prefix}{name}={text}"


def is_config_field(name: str) -> bool:
    """Returns whether a path of `--set` may begin with this name."""
    return name in (*field_types(ModelConfig), *field_types(StageConfig), "recipe")


def override_recipe(recipe: Recipe, overrides: Overrides) -> Recipe:
    """Applies the overrides whose paths begin with "recipe"."""
    return _changed(recipe, _under(overrides, "recipe"), "recipe.")


def override_model(config: ModelConfig, overrides: Overrides) -> ModelConfig:
    """Applies all other overrides, to the config and to its stages."""
    others = (*field_types(StageConfig), "stages", "recipe")
    own = {path: value for path, value in overrides.items() if path[0] not in others}
    for path in own:
        _require_known(path, [*_paths(config), *_paths(config.stages[0]), *_RECIPE_PATHS], "")
    stages = _set_in_stages(config.layout, config.stages, overrides)
    return _changed(config, own, "", stages=stages) if overrides else config


def _set_in_stages(
    layout: str, stages: Sequence[StageConfig], overrides: Overrides
) -> tuple[StageConfig, ...]:
    """Applies the overrides of stages' fields.

    A path without a stage's number goes to each stage that has it, and a loop's to each loop.
    """
    shapes = parse_layout(layout)
    numbers, has_loop = list(map(str, range(len(stages)))), any(one.looped for one in shapes)
    for path in _under(overrides, "stages"):
        require(
            len(path) > 1 and path[0] in numbers,
            f"--set {'.'.join(['stages', *path])}: a stage's field is written as in "
            f"stages.0.dropout, and {layout!r} has the stages 0 to {numbers[-1]}",
        )
    common = {
        path: value for path, value in overrides.items() if path[0] in field_types(StageConfig)
    }
    changed, known = [], []
    for number, stage, shape in zip(numbers, stages, shapes, strict=True):
        own = _under(_under(overrides, "stages"), number)
        for first, *_ in own if stage.shares is not None else ():
            require(
                first in ("loop", "pool", "shares"),
                f"stage {number} runs the blocks of stage {stage.shares}; set {first} there",
            )
        kinds = {path: value for path, value in (common | own).items() if path[1:] == ("kind",)}
        paths = list(_paths(_changed(stage, kinds, "")))
        paths = [path for path in paths if path[0] != "loop" or shape.looped or not has_loop]
        fitting = {path: value for path, value in common.items() if path in paths}
        changed.append(_changed(stage, fitting | own, f"stages.{number}." if own else ""))
        known += paths
    for path in common:
        _require_known(path, known, "")
    return tuple(changed)


def _under(overrides: Overrides, name: str) -> Overrides:
    """Returns the overrides whose paths begin with `name`, without that beginning."""
    return {path[1:]: value for path, value in overrides.items() if path[0] == name}


def _changed(record: Any, overrides: Overrides, prefix: str, **values: Any) -> Any:
    """Overrides a record's fields all at once, since its checks may tie them together."""
    if isinstance(record, Part) and ("kind",) in overrides:
        record = _of_kind(record, overrides["kind",])
    for path in overrides:  # a deeper name waits for its own level, where the kind may have changed
        if not (path and path[0] in field_types(type(record)) and _inner(record, path[0])):
            _require_known(path, list(_paths(record)), prefix)
    for name in dict.fromkeys(path[0] for path in overrides):
        kind, inner = field_types(type(record))[name], _under(overrides, name)
        if () in inner:
            require(len(inner) == 1, f"--set has {prefix}{name} both whole and field by field")
            values[name] = _value(inner[()], kind)
        else:
            values[name] = _changed(_inner(record, name), inner, f"{prefix}{name}.")
    return record.changed(**values) if values else record


def _of_kind(part: Part, kind: str) -> Part:
    """Returns a part of another kind, with the values that both take and that are no defaults."""
    cls = part_named(kind)
    kept = {
        field.name: getattr(part, field.name)
        for field in fields(part)
        if field.name in field_types(cls) and getattr(part, field.name) != field.default
    }
    return cls(**kept | {"kind": kind})


def _inner(record: Any, name: str) -> Any:
    """Returns the record in a field, a default one if the field is empty, or else None."""
    value = getattr(record, name)
    if value is not None:
        return value if is_dataclass(value) else None
    cls: Any = choices_of(field_types(type(record))[name])[0]
    cls = part_named(cls.usual_kind) if getattr(cls, "usual_kind", None) else cls
    try:
        return cls() if is_dataclass(cls) and callable(cls) else None
    except TypeError:  # it has fields without defaults, so it can only be given whole
        return None


def _paths(record: Any) -> Iterator[tuple[str, ...]]:
    for name in field_types(type(record)):
        yield (name,)
        if (inner := _inner(record, name)) is not None:
            yield from ((name, *rest) for rest in _paths(inner))


def _require_known(path: tuple[str, ...], known: Sequence[tuple[str, ...]], prefix: str) -> None:
    if path in known:
        return
    name, names = ".".join(path), list(dict.fromkeys(".".join(one) for one in known))
    same_end = [one for one in names if one.endswith(f".{name}")]
    nearest = (same_end or get_close_matches(name, names, n=1, cutoff=0))[0]
    raise LoopfoldError(f"--set: there is no {prefix}{name:.80}; did you mean {prefix}{nearest}?")


def _value(text: str, kind: Any) -> Any:
    """Reads JSON such as 0.3, true or [0.9, 0.95], unless the field takes this very word."""
    if any(get_origin(one) is Literal and text in get_args(one) for one in choices_of(kind)):
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for read in (int, float, json.loads):
        with suppress(ValueError, RecursionError):
            return read(text)
    return text
