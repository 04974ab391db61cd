"""Makes a command's Python function, and its help, from the declaration of its options."""

import functools
import inspect
import logging
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from loopfold.config.options import Data, Options
from loopfold.config.records import choices_of, convert, given_types
from loopfold.data.tables.writing import STANDARD_OUTPUT
from loopfold.errors import LoopfoldError, first_line, reject_keywords
from loopfold.launch import launched_rank
from loopfold.progress import inform, tell
from loopfold.user_code import import_plugin

_Options = TypeVar("_Options")
_Result = TypeVar("_Result")
_Keywords = ParamSpec("_Keywords")

# `help` lists these first, after the arguments that are given by position.
MAIN_OPTIONS = "data", "task", "target", "prompt", "out", "layout", "init", "minutes", "steps"
LAST_GROUPS = "Model options", "Text options", "Recipe options", "Run options", "Plugin options"
HELP_WIDTH = 92


def takes(
    options: Callable[_Keywords, _Options],
) -> Callable[[Callable[[_Options], _Result]], Callable[_Keywords, _Result]]:
    """Turns a function of an options object into one that takes the object's fields.

    The new function also imports any plugins, shows the log unless it is to be quiet, and lets
    data from Python stand in for files. Its signature and docstring list every option.
    """
    declared: Any = options

    def decorate(function: Callable[[_Options], _Result]) -> Callable[_Keywords, _Result]:
        signature = _signature(declared, inspect.signature(function).return_annotation)

        @functools.wraps(function)
        def call(*args: _Keywords.args, **keywords: _Keywords.kwargs) -> _Result:
            reject_keywords(function.__name__, keywords, signature.parameters)
            try:
                given = signature.bind(*args, **keywords).arguments
            except TypeError as error:
                raise TypeError(f"{function.__name__}{signature!s:.60}...: {error}") from None
            with _naming_files(), showing_log(bool(given.get("quiet"))), ExitStack() as files:
                for path in convert(tuple[Path, ...], given.get("plugin") or (), "plugin"):
                    import_plugin(path)  # first, since the other options may name its parts
                return function(declared(**_with_files(declared, given, files)))

        call.__doc__ = f"{inspect.getdoc(function) or ''}\n\n{_described(declared)}"
        call.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
        call.__annotations__["return"] = signature.return_annotation
        vars(call)["__signature__"] = signature
        return call

    return decorate


class ToStandardError(logging.Handler):
    """Looks up stderr for each message, because a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        show = tell if record.levelno >= logging.WARNING else inform
        show(record.getMessage())


@contextmanager
def showing_log(quiet: bool, always: bool = False) -> Iterator[None]:
    """Shows loopfold's log within the block, or only its warnings if `quiet`.

    A program that has set up logging keeps its own handlers and level, unless `always` is set.
    """
    log, handler = logging.getLogger("loopfold"), ToStandardError()
    level = log.level
    if always or not log.hasHandlers():
        log.addHandler(handler)
        log.setLevel(logging.ERROR if launched_rank() else logging.INFO)
    if quiet:
        log.setLevel(max(log.getEffectiveLevel(), logging.WARNING))
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def groups_of(options: type[Options]) -> dict[Any, list[Field[Any]]]:
    """Returns a command's fields by the shared class that declares them, its own under None."""
    shared = [cls for cls in reversed(options.__mro__) if "group" in vars(cls)]
    groups: dict[Any, list[Field[Any]]] = {None: []}
    for field in fields(options):
        owner = next((cls for cls in shared if field in fields(cls)), None)
        groups.setdefault(owner, []).append(field)
    return groups


def default_of(options: type[Options], field: Field[Any]) -> str:
    """Returns an option's default in words, which is empty if there is nothing to say."""
    value = options.defaults.get(field.name, field.metadata.get("unset"))
    value = field.default if value is None else value
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    words = {"None": "", "False": "", "True": "on", str(STANDARD_OUTPUT): "standard output"}
    return "" if value is MISSING else words.get(str(value), str(value))


def help_of(options: type[Options], field: Field[Any], more: str = "") -> str:
    """Returns what `--help`, `help` and the reference say of an option."""
    text, default = f"{field.metadata['help']} {more}".rstrip(), default_of(options, field)
    if field.default is MISSING and not field.metadata.get("is_argument"):
        return f"{text} Required."
    return f"{text} Default: {default}." if default else text


@contextmanager
def _naming_files() -> Iterator[None]:
    """Gives a message for the system's errors with a file, such as a name that is too long."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise LoopfoldError(f"{error.filename!s:.200}: {first_line(error)}") from None


def _with_files(options: type[Options], given: dict[str, Any], files: ExitStack) -> dict[str, Any]:
    """Replaces rows and texts from Python by temporary files, which last as long as `files`."""
    from loopfold.data.in_memory import as_file, is_in_memory

    return {
        name: files.enter_context(as_file(value, name, labelled=name not in options.unlabelled))
        if given_types(options)[name] in (Data, Data | None) and is_in_memory(value)
        else value
        for name, value in given.items()
    }


def _sections(options: type[Options]) -> dict[str, list[Field[Any]]]:
    """Returns the fields under their headings, the important ones first."""
    by_name = {field.name: field for field in fields(options)}
    main = [field for field in by_name.values() if field.metadata.get("is_argument")]
    main += [
        by_name[name] for name in MAIN_OPTIONS if name in by_name and by_name[name] not in main
    ]
    sections = {"Arguments": main}
    for owner, members in groups_of(options).items():
        title = f"{owner.group.capitalize()} options" if owner else "Arguments"
        sections.setdefault(title, []).extend([one for one in members if one not in main])
    titles = [*(title for title in sections if title not in LAST_GROUPS), *LAST_GROUPS]
    return {title: sections[title] for title in titles if sections.get(title)}


class _Signature(inspect.Signature):
    """Prints without its dozens of annotations, which the docstring lists one to a line."""

    def __str__(self) -> str:
        bare = [one.replace(annotation=one.empty) for one in self.parameters.values()]
        return f"{inspect.Signature(bare)} -> {_type_name(self.return_annotation)}"


def _signature(options: type[Options], returns: Any) -> inspect.Signature:
    by_position = [field for field in fields(options) if not field.kw_only]
    by_keyword = [one for members in _sections(options).values() for one in members if one.kw_only]
    parameter = inspect.Parameter
    parameters = [
        parameter(
            field.name,
            parameter.KEYWORD_ONLY if field.kw_only else parameter.POSITIONAL_OR_KEYWORD,
            default=parameter.empty if field.default is MISSING else field.default,
            annotation=given_types(options)[field.name],
        )
        for field in by_position + by_keyword
    ]
    return _Signature(parameters, return_annotation=returns)


def _described(options: type[Options]) -> str:
    """Returns the part of a docstring that explains each option, with keywords for flags."""
    lines = []
    for title, members in _sections(options).items():
        lines.append(f"{title}:")
        for field in members:
            text = help_of(options, field, field.metadata.get("in_python", ""))
            text = re.sub(r"--([a-z][a-z0-9-]*)", lambda m: f"`{m[1].replace('-', '_')}`", text)
            text = text.replace("Default: standard output.", "Without it, the result has the rows.")
            lines.append(f"    {field.name}: {_type_name(given_types(options)[field.name])}")
            lines.append(textwrap.indent(textwrap.fill(text, HELP_WIDTH - 8), " " * 8))
        lines.append("")
    return "\n".join(lines)


def _type_name(annotation: Any) -> str:
    """Returns an annotation without the names of modules."""
    names = " | ".join(map(inspect.formatannotation, choices_of(annotation)))
    return re.sub(r"\b(\w+\.)+(?=\w)", "", names).replace("NoneType", "None")
