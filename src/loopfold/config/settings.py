"""`--set PATH=VALUE`: any field of a model's config, or of its recipe."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from typing import Any, Literal, get_args, get_origin

from loopfold.config.layout import parse_layout
from loopfold.config.model import ModelConfig
from loopfold.config.options import Options, option
from loopfold.config.parts import Part, part_named
from loopfold.config.recipe import Recipe
from loopfold.config.records import choices_of, field_types, to_plain
from loopfold.config.stage import StageConfig
from loopfold.errors import LoopfoldError, flag, require

MAX_DEPTH = 8  # of a path
_HAVE_FLAGS = "layout", "width", "context", "vocab_size"
_FROM_THE_DATA = "prompt", "problems", "end_token"
_RECIPE_PATHS = [("recipe", name) for name in field_types(Recipe)]
_WORDS = {"true": True, "false": False, "none": None, "null": None}

Settings = dict[tuple[str, ...], str]  # by path: the value as it was typed


class SetOptions(Options):
    set: Mapping[str, Any] | tuple[str, ...] = option(
        "Any field, as in loop.damping=0.3, stages.1.norm.kind=layer or recipe.epsilon=1e-6. "
        "Repeatable.",
        (),
        repeats=True,
    )

    def check(self) -> None:
        super().check()
        if isinstance(self.set, Mapping):
            object.__setattr__(self, "set", tuple(_as_texts(self.set)))
        for first, *_ in self.settings:
            require(first not in _HAVE_FLAGS, f"--set takes no {first}; give {flag(first)}")
            require(first not in _FROM_THE_DATA, f"--set takes no {first}, which the data decides")

    @property
    def settings(self) -> Settings:
        settings: Settings = {}
        for text in self.set:
            name, _, value = (part.strip() for part in text.partition("="))
            path = tuple(name.replace("-", "_").split("."))
            require(
                value and all(path) and len(path) <= MAX_DEPTH,
                f"--set takes a path and a value, as in loop.damping=0.3, not {text!r:.80}",
            )
            require(path not in settings, f"--set has {name} twice")
            settings[path] = value
        return settings


def _as_texts(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value := to_plain(value), Mapping) and value:
            yield from _as_texts(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            yield f"{prefix}{name}={text}"


def is_config_field(name: str) -> bool:
    """Whether a path may begin so."""
    return name in (*field_types(ModelConfig), *field_types(StageConfig), "recipe")


def set_in_recipe(recipe: Recipe, settings: Settings) -> Recipe:
    return _changed(recipe, _under(settings, "recipe"), "recipe.")


def set_in_model(config: ModelConfig, settings: Settings) -> ModelConfig:
    others = (*field_types(StageConfig), "stages", "recipe")
    own = {path: value for path, value in settings.items() if path[0] not in others}
    for path in own:
        _require_known(path, [*_paths(config), *_paths(config.stages[0]), *_RECIPE_PATHS], "")
    stages = set_in_stages(config.layout, config.stages, settings)
    return _changed(config, own, "", stages=stages) if settings else config


def set_in_stages(
    layout: str, stages: Sequence[StageConfig], settings: Settings
) -> tuple[StageConfig, ...]:
    """A path without a stage's number goes to each stage that has it, and a loop's to each loop."""
    shapes = parse_layout(layout)
    numbers, has_loop = list(map(str, range(len(stages)))), any(one.looped for one in shapes)
    for path in _under(settings, "stages"):
        require(
            len(path) > 1 and path[0] in numbers,
            f"--set {'.'.join(['stages', *path])}: a stage's field is written as in "
            f"stages.0.dropout, and {layout!r} has the stages 0 to {numbers[-1]}",
        )
    common = {
        path: value for path, value in settings.items() if path[0] in field_types(StageConfig)
    }
    changed, known = [], []
    for number, stage, shape in zip(numbers, stages, shapes, strict=True):
        own = _under(_under(settings, "stages"), number)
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


def _types(record: Any) -> dict[str, Any]:
    return field_types(record.__class__)


def _under(settings: Settings, name: str) -> Settings:
    return {path[1:]: value for path, value in settings.items() if path[0] == name}


def _changed(record: Any, settings: Settings, prefix: str, **values: Any) -> Any:
    """All fields of a record change at once, since its checks may tie them together."""
    if isinstance(record, Part) and ("kind",) in settings:
        record = _of_kind(record, settings["kind",])
    for path in settings:  # a deeper name waits for its own level, where the kind may have changed
        if not (path and path[0] in _types(record) and _inner(record, path[0])):
            _require_known(path, list(_paths(record)), prefix)
    for name in dict.fromkeys(path[0] for path in settings):
        kind, inner = _types(record)[name], _under(settings, name)
        if () in inner:
            require(len(inner) == 1, f"--set has {prefix}{name} both whole and field by field")
            values[name] = _value(inner[()], kind)
        else:
            values[name] = _changed(_inner(record, name), inner, f"{prefix}{name}.")
    return record.changed(**values) if values else record


def _of_kind(part: Part, kind: str) -> Part:
    """Another kind keeps the fields that both have, unless they are at their defaults."""
    cls = part_named(kind)
    kept = {
        field.name: getattr(part, field.name)
        for field in fields(part)
        if field.name in field_types(cls) and getattr(part, field.name) != field.default
    }
    return cls(**kept | {"kind": kind})


def _inner(record: Any, name: str) -> Any:
    """The record in a field, or one of defaults where the field is empty."""
    value = getattr(record, name)
    if value is not None:
        return value if is_dataclass(value) else None
    cls: Any = choices_of(_types(record)[name])[0]
    try:
        return cls() if is_dataclass(cls) and callable(cls) else None
    except TypeError:  # it has fields without defaults, so it can only be given whole
        return None


def _paths(record: Any) -> Iterator[tuple[str, ...]]:
    for name in _types(record):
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
    """JSON, as in 0.3, true or [0.9, 0.95], unless the field takes this very word."""
    if any(get_origin(one) is Literal and text in get_args(one) for one in choices_of(kind)):
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for read in (int, float, json.loads):
        with suppress(ValueError, RecursionError):
            return read(text)
    return text
