"""How a command's options are declared.

One declaration gives its flags, their help, the keywords of its function and its part of the
reference page. Nothing heavy is imported, so help and mistakes are quick.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, ParamSpec, TypeVar, dataclass_transform

from loopfold.config.records import Record, convert
from loopfold.config.stage import LoopCount
from loopfold.errors import LoopfoldError, first_line, flag, require
from loopfold.user_code import import_plugin

Result = dict[str, Any]
_Options = TypeVar("_Options")
_Keywords = ParamSpec("_Keywords")

LoopCounts = tuple[int, ...]
TaskName = str | Callable[..., Any]  # in Python, a task may be given as a function
MODEL = "The folder of a model or a run, or a hub name."
LOOPS = "One count for all looped stages, or one for each."
DEVICE = "Such as cpu, cuda, cuda:1 or mps."
INT8 = "Use 8-bit weights: a language model's, or an encoder's graph from shrink --int8."
QUIET = "Show only warnings and the result."
ROW_FILES = "A CSV, TSV, workbook, JSON, Parquet, CoNLL or SQuAD file."
OUT = "The file to write: .csv, .tsv, .xlsx or .parquet."
ENCODING = "Of the text files, such as cp1251."


def option(help: str, default: Any = None, *, unset: object = None, repeats: bool = False) -> Any:
    """`unset` is what a default of None stands for. `repeats` means one value for each flag."""
    return dataclasses.field(
        default=default, metadata={"help": help, "unset": unset, "repeats": repeats}
    )


def keyword(help: str) -> Any:
    """An option of the Python function alone, since no flag could hold its value."""
    return dataclasses.field(default=None, metadata={"help": help, "is_keyword": True})


def flag_fields(options: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(options) if "is_keyword" not in field.metadata]


def required(help: str) -> Any:
    return option(help, dataclasses.MISSING)


def argument(help: str, *, default: Any = dataclasses.MISSING, kw_only: bool = False) -> Any:
    """An option that needs no flag."""
    metadata = {"help": help, "is_argument": True}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


@dataclass_transform(
    frozen_default=True, kw_only_default=True, field_specifiers=(required, argument)
)
class Options(Record):
    """Each subclass is a frozen dataclass. A command's docstring is its line in the help."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    group: ClassVar[str]  # the heading of options that several commands share
    defaults: ClassVar[Mapping[str, object]] = {}  # a command's own `unset` for shared options

    @property
    def only_converts(self) -> bool:
        """Whether a model is to be written without training, and so needs no data."""
        return False

    @property
    def has_command_line(self) -> bool:
        """Whether flags could say the same, which they cannot of a config from Python."""
        return not getattr(self, "config", None)

    def __init_subclass__(cls, kw_only: bool = True) -> None:
        dataclass(cls, frozen=True, kw_only=kw_only)


def takes(
    options: Callable[_Keywords, _Options],
) -> Callable[[Callable[[_Options], Result]], Callable[_Keywords, Result]]:
    """Turns a function of an options object into one that takes the object's fields.

    It imports any plugins first, since the other options may name their parts.
    """

    def decorate(function: Callable[[_Options], Result]) -> Callable[_Keywords, Result]:
        @functools.wraps(function)
        def call(*args: _Keywords.args, **keywords: _Keywords.kwargs) -> Result:
            try:
                for path in convert(tuple[Path, ...], keywords.get("plugin") or (), "plugin"):
                    import_plugin(path)
                return function(options(*args, **keywords))
            except OSError as error:  # such as a name that is too long, or a forbidden folder
                if error.filename is None:
                    raise
                raise LoopfoldError(f"{error.filename!s:.200}: {first_line(error)}") from None

        call.__wrapped__ = options  # type: ignore[assignment]  # so that help() shows the fields
        return call

    return decorate


class PluginOptions(Options):
    group = "plugin"

    plugin: tuple[Path, ...] = option(
        "A Python file that registers parts of your own. Repeatable.", (), repeats=True
    )


class FileOptions(Options):
    encoding: str | None = option(ENCODING, unset="detected")


class ModelUse(PluginOptions, FileOptions, kw_only=False):
    """The options of a command that serves several kinds of model."""

    model: Path = argument(MODEL)
    _: KW_ONLY
    device: str = option(DEVICE, "auto")
    quiet: bool = option(QUIET, False)

    def refuse(self, noun: str, *names: str) -> None:
        """Options that mean nothing to this kind of model."""
        for name in names:
            require(
                getattr(self, name) in (getattr(type(self), name), ()),
                f"{self.model} is {noun}, so it takes no {flag(name)}",
            )


class Prediction(ModelUse, kw_only=False):
    """The options of `predict` that are no one application's."""

    file: Path | object = argument(
        ROW_FILES
    )  # in Python, an encoder also takes what `pipeline` does
    out: Path | None = option(f"{OUT} Or .npy, for embeddings.", unset=Path("-"))
    loops: LoopCounts | None = option(LOOPS, unset="as written; for a reasoner auto")


class Scoring(ModelUse, kw_only=False):
    """The options of `eval` that are no one application's."""

    data: tuple[Path, ...] = option("Files or folders.", (), unset="what the run held out")
    field: str | None = option("The field or column with the text.", unset="text, or else content")
    loops: Literal["auto"] | LoopCounts | None = option(
        f"{LOOPS} Or auto.", unset="as written; for a reasoner auto"
    )


class Plots(Options, kw_only=False):
    """Those of `eval` for a sweep over loop counts."""

    max_loops: LoopCount | None = option(
        "The end of the sweep.", unset="as written; for a learner five times that, and at least 100"
    )
    out: Path | None = option("The folder for the plots.", unset="plots, in the model's folder")

    def plots_folder(self, model: Path) -> Path:
        """A folder with a hub model's name would hide that model from then on."""
        return self.out or (model if model.is_dir() else Path()) / "plots"
