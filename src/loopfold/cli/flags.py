"""From a command line, and the TOML file that it may name, to a job's keywords."""

import dataclasses
import io
import re
import tomllib
from contextlib import redirect_stderr
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro import conf

from loopfold.config.options import TaskName
from loopfold.config.records import convert, field_types
from loopfold.data.files.encoding import decoded
from loopfold.errors import LoopfoldError, first_line, flag, require, suggest

MAX_CONFIG_BYTES = 1 << 20
REPEATED = "prompt", "stop"  # given once for each value, since a value may well be several words
RIVALS = (  # a flag for one of a group makes the whole group in the file give way
    ("steps", "minutes", "epochs"),
    ("layout", "preset", "speedup", "max_drop"),
    *((name,) for name in REPEATED),
)


def parse(options: type, command: str, arguments: list[str]) -> tuple[dict[str, Any], Any]:
    """The keywords, and all flags as attributes. A flag beats the file, and that the default."""
    defaults = _read_config(_value_of("--config", arguments), options)
    for group in RIVALS:
        if any(_value_of(flag(name), arguments) is not None for name in group):
            defaults = {name: value for name, value in defaults.items() if name not in group}
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            flags: Any = tyro.cli(
                _flags(options, defaults),
                prog=f"loopfold {command}",
                description=options.__doc__,
                args=arguments,
                config=(conf.DisallowNone,),
            )
    except SystemExit as stop:
        if not stop.code:
            raise
        problem = _one_line(complaint.getvalue())
        raise LoopfoldError(f"{problem}; see loopfold {command} --help") from None
    return {name: getattr(flags, name) for name in field_types(options)}, flags


def _flags(options: type, defaults: dict[str, Any]) -> type:
    """A subclass, which inherits the help. A first field, or a file, needs no flag."""
    fields: list[Any] = []
    first = next((field.name for field in dataclasses.fields(options) if not field.kw_only), None)
    for field in dataclasses.fields(options):
        marks: list[Any] = [conf.UseAppendAction] * (field.name in REPEATED)
        default = defaults.get(field.name, field.default)
        if field.name in (first, "file", "new"):
            marks += [conf.Positional, conf.arg(metavar=field.name.upper())]
        elif default in (None, ()):  # the help itself says what is derived
            marks += [conf.arg(help_behavior_hint="")]
        kind = field_types(options)[field.name]
        kind = str | None if kind == TaskName | None else kind  # a flag cannot hold a function
        kind = Annotated[kind, *marks] if marks else kind
        fields.append((field.name, kind, dataclasses.field(default=default)))
    as_json = conf.arg(help="Print the result as one JSON object.")
    from_file = conf.arg(help="Read options from a file.", metavar="TOML", help_behavior_hint="")
    fields += [
        ("json", Annotated[bool, as_json], defaults.get("json", False)),
        ("config", Annotated[str | None, from_file], None),
    ]
    if "quiet" not in field_types(options):  # so that every command takes it
        silent = conf.arg(help="Show only warnings and the result.")
        fields.append(("quiet", Annotated[bool, silent], defaults.get("quiet", False)))
    unchecked = {"__post_init__": lambda self: None}  # the job checks, in its own words
    return dataclasses.make_dataclass(
        "Flags", fields, bases=(options,), namespace=unchecked, frozen=True, kw_only=True
    )


def _value_of(name: str, arguments: list[str]) -> str | None:
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if word.partition("=")[0] == name:
            return word.partition("=")[2] or following
    return None


def _read_config(name: str | None, options: type) -> dict[str, Any]:
    if not name:
        return {}
    path, kinds, values = Path(name), {**field_types(options), "json": bool, "quiet": bool}, {}
    try:
        require(path.stat().st_size <= MAX_CONFIG_BYTES, "it is over 1 MiB")
        with decoded(lambda: path.open("rb"), path) as file:
            table = tomllib.loads(file.read())
        for key, value in table.items():
            option = key.replace("-", "_")
            require(option in kinds, f"unknown option {key!r}; {suggest(option, kinds)}")
            values[option] = convert(kinds[option], value, key)
    except (OSError, ValueError, RecursionError) as error:
        raise LoopfoldError(f"{path}: {first_line(error).removeprefix(f'{path} ')}") from None
    return values


def _one_line(box: str) -> str:
    """tyro explains a mistake in a box: a title, a rule, the problem with indented help, a rule."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", box).replace("│", " ")
    sections = re.split(r"^.*(?:─|-{8}).*$", plain, flags=re.MULTILINE)
    lines = sections[min(1, len(sections) - 1)].splitlines()
    text = " ".join(line for line in lines if not line.startswith(" " * 10))
    return re.sub(r"'None', |, 'None'|\. Got errors.*", "", " ".join(text.split())).rstrip(".")
