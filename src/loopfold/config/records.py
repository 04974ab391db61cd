"""Converts dataclasses to plain data and back, and checks each value against its annotation."""

import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    Self,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from loopfold.errors import LoopfoldError, reject_keywords, require_range, suggest

T = TypeVar("T")
Given = TypeVar("Given")
Held = TypeVar("Held")
MAX_SIZE = 1 << 20  # of any one dimension
MAX_SEED = 2**63 - 1


class Between(NamedTuple):
    """The limits of a number, for use in `Annotated`."""

    low: float
    high: float = math.inf


Count = Annotated[int, Between(1)]
Size = Annotated[int, Between(1, MAX_SIZE)]
SizeOrZero = Annotated[int, Between(0, MAX_SIZE)]
Share = Annotated[float, Between(0, 1)]
Weight = Annotated[float, Between(0)]
Seed = Annotated[int, Between(0, MAX_SEED)]

_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    Path: "a path",
}


class Converted(Generic[Given, Held]):
    """Annotates a field that takes a `Given`, such as any path, and holds it as a `Held`.

    Type checkers read it as a descriptor. At run time `Record` does the converting.
    """

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type | None = None) -> Held: ...

        def __set__(self, instance: object, value: Given) -> None: ...


Many = Converted[T | Sequence[T], tuple[T, ...]]
MaybeMany = Converted[T | Sequence[T] | None, tuple[T, ...] | None]


def field_types(cls: type) -> dict[str, Any]:
    """Returns the type that each field of a dataclass holds, with any limits, by its name."""
    return _types(cast(Hashable, cls), given=False)


def given_types(cls: type) -> dict[str, Any]:
    """Returns the type that each field of a dataclass takes, by its name."""
    return _types(cast(Hashable, cls), given=True)


@functools.cache
def _types(cls: Any, given: bool) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=not given)
    kinds = {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    return {
        name: get_args(kind)[0 if given else 1] if get_origin(kind) is Converted else kind
        for name, kind in kinds.items()
    }


class Record:
    """A base for frozen dataclasses that are built from users' values and files."""

    if not TYPE_CHECKING:  # which would take this for the constructor's signature

        def __new__(cls, *_: Any, **keywords: Any) -> Self:
            reject_keywords(cls.__name__, keywords, cls.__dataclass_fields__)
            return super().__new__(cls)

    def __post_init__(self) -> None:
        cls: Any = type(self)
        for name, kind in field_types(cls).items():
            object.__setattr__(self, name, convert(kind, getattr(self, name), name))
        self.check()

    def check(self) -> None:
        """Refuses values of the right type that make no sense."""

    def changed(self, **values: Any) -> Self:
        """Returns a copy with these values, as `--set` makes it."""
        return dataclasses.replace(self, **values)  # type: ignore[type-var]

    @classmethod
    def class_for(cls, data: dict[str, Any]) -> type:
        """Returns the class that some plain data stands for, which may be a subclass."""
        return cls


def override(record: T, **values: Any) -> T:
    """Returns a copy of a dataclass with those of the values that are not None."""
    given = {name: value for name, value in values.items() if value is not None}
    return dataclasses.replace(record, **given)  # type: ignore[type-var]


def to_plain(value: Any) -> Any:
    """Returns dataclasses as dicts and tuples as lists, so that JSON can hold them."""
    if dataclasses.is_dataclass(value):
        return {f.name: to_plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return [to_plain(item) for item in value]
    return value


def from_plain(cls: type[T], data: dict[str, Any]) -> T:
    """Builds a record from plain data, and refuses unknown and missing fields."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    names = [field.name for field in fields]
    for name in data:
        if name not in names:
            raise LoopfoldError(f"unknown setting {name!r}; {suggest(name, names)}")
    for field in fields:
        if field.default is field.default_factory and field.name not in data:  # both MISSING
            raise LoopfoldError(f"the setting {field.name!r} is missing")
    return cls(**data)


def choices_of(kind: Any) -> tuple[Any, ...]:
    """Returns the members of a union, or else the one type."""
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def convert(kind: Any, value: Any, name: str) -> Any:
    """Returns `value` as a `kind`, or refuses it under its `name`.

    A lone value stands for a tuple of one, and a dict for a record.
    """
    for choice in choices_of(kind):
        if get_origin(choice) is tuple:
            if value is not None:
                items = value if isinstance(value, list | tuple | range) else [value]
                return tuple(convert(get_args(choice)[0], item, name) for item in items)
        elif get_origin(choice) is Annotated:
            if value is not None:
                number, limits = get_args(choice)
                require_range(name, value := convert(number, value, name), *limits)
                return value
        elif get_origin(choice) is Literal:
            if value in get_args(choice):
                return value
        elif hasattr(choice, "class_for") and isinstance(value, dict):
            return convert(choice, from_plain(choice.class_for(value), value), name)
        elif (
            hasattr(choice, "from_user") and value is not None
        ):  # a class that reads users' values itself
            return value if isinstance(value, choice) else choice.from_user(value, name)
        elif choice is str and type(value).__module__ == "torch" and name == "device":
            return str(value)
        elif choice in (int, float):
            number = numbers.Integral if choice is int else numbers.Real
            if isinstance(value, number) and not isinstance(value, bool):
                return choice(value)
        elif choice is Path and isinstance(value, str | os.PathLike):
            if isinstance(value, Path) and value.is_absolute():
                return value  # with its class, which may be that of rows from Python
            return Path(os.path.expanduser(value))  # noqa: PTH111, as Path's own fails on ~name
        elif isinstance(value, get_origin(choice) or choice):
            return value
    wanted = " or ".join(describe(one) for one in choices_of(kind) if one is not NoneType)
    raise LoopfoldError(f"{name} must be {wanted}, not {value!r:.60}")


def describe(kind: Any) -> str:
    """Returns a type in words, for a message."""
    if get_origin(kind) is Literal:
        return " or ".join(map(repr, get_args(kind)))
    kind = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    return _NAMES.get(kind, f"a {kind.__name__}")


def differences(old: Any, new: Any, name: str = "") -> list[tuple[str, Any, Any]]:
    """Returns the dotted names at which two pieces of plain data differ, with both values."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [(name, old, new)]
    return [
        found
        for key in old | new
        for found in differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    ]
