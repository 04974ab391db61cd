"""Turns a command line, and the TOML file that it may name, into a function's keywords."""

import argparse
import re
import tomllib
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, get_args, get_origin

from loopfold.command import groups_of, help_of
from loopfold.config.options import QUIET, ModelSource, Options, flag_fields, option
from loopfold.config.records import choices_of, convert, describe, field_types
from loopfold.data.sources import decoded
from loopfold.errors import LoopfoldError, first_line, flag, require, suggest

MAX_CONFIG_BYTES = 1 << 20
RIVALS = (  # a flag for one of a group overrides the whole group in the file
    {"steps", "minutes", "epochs"},
    {"layout", "preset", "speedup", "max_drop"},
)
_FLAG = re.compile(r"--?[A-Za-z][^=]*")
_VALUE = "\0"  # goes before a value such as --- or -1e-3, which argparse would take for a flag


class CommonOptions(Options):
    """Every command takes these, and `--help`."""

    group = "common"

    json: bool = option("Print the result as one JSON object.", False)
    config: Path | None = option("A TOML file of options, as in ff-active = 4. Flags override it.")
    quiet: bool = option(QUIET, False)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LoopfoldError(f"{message.replace(_VALUE, '')}; see {self.prog} --help")


def parse(options: Any, command: str, words: list[str]) -> tuple[dict[str, Any], CommonOptions]:
    """Returns the keywords that are given, and the options of the command line itself."""
    parser = _parser(options, command)
    found, unknown = parser.parse_known_intermixed_args(list(map(_for_argparse, words)))
    given = {name: value for name, value in vars(found).items() if value is not None}
    if given.get("loops") == ["auto"]:  # --loops takes a list of counts, or this one word
        given["loops"] = "auto"
    _return_arguments_from_target(options, given)
    if unknown:
        known = [flag(name) for name in _flag_types(options)]
        close = get_close_matches(unknown[0].partition("=")[0], known, n=1, cutoff=0.8)
        parser.error(
            f"unknown option {unknown[0]}" + "".join(f"; did you mean {c}?" for c in close)
        )
    stored = _read_config(Path(given["config"]), options) if "config" in given else {}
    overridden = {name for group in RIVALS if group & given.keys() for name in group}
    values: dict[str, Any] = {
        name: value for name, value in stored.items() if name not in overridden
    } | given
    for field in fields(options):
        if field.default is MISSING and field.name not in values:
            parser.error(f"{name_of(field)} is required")
    keywords = {name: values[name] for name in _flag_types(options) if name in values}
    return keywords, CommonOptions(json=values.get("json", False), quiet=values.get("quiet", False))


def _return_arguments_from_target(options: Any, given: dict[str, Any]) -> None:
    """Moves the words that --target took, as in `--target label MODEL`, to missing arguments."""
    arguments = (field.name for field in fields(options) if field.metadata.get("is_argument"))
    absent, taken = [name for name in arguments if name not in given], given.get("target")
    if isinstance(taken, list) and 0 < len(absent) < len(taken) and "config" not in given:
        given |= zip(absent, taken[-len(absent) :], strict=True)
        del taken[-len(absent) :]


def grouped(options: Any) -> dict[Any, list[Field[Any]]]:
    """Returns a command's flags by the shared class that declares them, its own under None."""
    flags = [field for field in flag_fields(options) if field.name != "quiet"]
    groups = {o: [one for one in own if one in flags] for o, own in groups_of(options).items()}
    return groups | {CommonOptions: list(fields(CommonOptions))}


def name_of(field: Field[Any]) -> str:
    """Returns an option's name in the help: a flag, or an argument in capitals."""
    return field.name.upper() if field.metadata.get("is_argument") else flag(field.name)


def _flag_types(options: Any) -> dict[str, Any]:
    return {field.name: field_types(options)[field.name] for field in flag_fields(options)}


def _parser(options: Any, command: str) -> _Parser:
    names = [name_of(field) for field in fields(options) if field.metadata.get("is_argument")]
    usage = " ".join(["%(prog)s", *names, "[OPTIONS]"])
    parser = _Parser(f"loopfold {command}", usage, options.__doc__, allow_abbrev=False)
    kinds = field_types(CommonOptions) | _flag_types(options)
    for owner, members in grouped(options).items():
        group = parser.add_argument_group(f"{owner.group} options") if owner else parser
        for field in members:
            keywords = _argparse_keywords(field, kinds[field.name])
            name = field.name if field.metadata.get("is_argument") else flag(field.name)
            group.add_argument(name, help=help_of(options, field).replace("%", "%%"), **keywords)
    return parser


def _argparse_keywords(field: Field[Any], kind: Any) -> dict[str, Any]:
    """Returns argparse's keywords for a field of this type. The options' class checks values."""
    many = next((one for one in choices_of(kind) if get_origin(one) is tuple), None)
    kind = get_args(many)[0] if many else choices_of(kind)[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    kind = get_args(kind)[0] if get_origin(kind) is Annotated else kind

    def value(text: str) -> Any:
        with suppress(ValueError):
            return kind(text.lstrip(_VALUE)) if kind in (int, float) else text.lstrip(_VALUE)
        if text == "auto":
            return text
        raise argparse.ArgumentTypeError(f"{text.lstrip(_VALUE)!r:.40} is not {describe(kind)}")

    if field.metadata.get("is_argument"):  # it is optional here, since the file may give it
        return {
            "type": value,
            "nargs": "*" if many else "?",
            "metavar": name_of(field),
            "default": argparse.SUPPRESS,
        }
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    metavar = {int: "N", float: "X", Path: "PATH", ModelSource: "PATH"}.get(kind, "TEXT")
    if field.metadata["repeats"]:
        return {"type": value, "metavar": metavar, "action": "append"}
    return {"type": value, "metavar": metavar, "nargs": "*" if many else None}


def _for_argparse(word: str) -> str:
    if name := _FLAG.match(word):  # --ff_active is --ff-active
        return word if " " in name[0] else name[0].replace("_", "-") + word[name.end() :]
    return _VALUE + word if word.startswith("-") else word


def _read_config(path: Path, options: Any) -> dict[str, Any]:
    kinds, values = {**_flag_types(options), "json": bool, "quiet": bool}, {}
    try:
        require(path.stat().st_size <= MAX_CONFIG_BYTES, "it is over 1 MiB")
        with decoded(lambda: path.open("rb"), path) as file:
            table = tomllib.loads(file.read())
        for key, value in table.items():
            name = key.replace("-", "_")
            require(name in kinds, f"unknown option {key!r}; {suggest(name, kinds)}")
            values[name] = convert(kinds[name], value, key)
    except (OSError, ValueError, RecursionError) as error:
        raise LoopfoldError(f"{path}: {first_line(error).removeprefix(f'{path} ')}") from None
    return values
