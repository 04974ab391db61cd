"""How a command's options are declared.

One declaration gives its flags, their help, the keywords of its function and its part of the
reference page. Nothing heavy is imported, so help and mistakes are quick.
"""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, dataclass_transform

from loopfold.config.records import Converted, MaybeMany, Record, convert
from loopfold.config.stage import LoopCount
from loopfold.errors import flag, require

Result = dict[str, Any]


class LoadedModel(Protocol):
    """A model of ours, as from `load`, described without importing torch."""

    loaded_from: Path | None


@dataclass(frozen=True)
class ModelSource:
    """The model that a command is given: a folder or a hub name, or one that is loaded."""

    path: Path | None  # for a loaded model, where it came from, if anywhere
    loaded: LoadedModel | None = None

    @classmethod
    def from_user(cls, value: Any, name: str) -> "ModelSource":
        if isinstance(value, str | os.PathLike):
            return cls(convert(Path, value, name))
        require(
            hasattr(value, "loaded_from"),
            f"{name} must be a path, a hub name or a model of loopfold's, not {value!r:.60}",
        )
        return cls(value.loaded_from, value)

    def __str__(self) -> str:
        return str(self.path or "the model")


PathLike = str | os.PathLike[str]
Data = PathLike | Iterable[Any]  # a path, several paths, or the rows or texts themselves
OnePath = Converted[PathLike, Path]
MaybePath = Converted[PathLike | None, Path | None]
Paths = Converted[PathLike | Sequence[PathLike], tuple[Path, ...]]
File = Converted[Data, Path]
MaybeFile = Converted[Data | None, Path | None]
Files = Converted[Data, tuple[Path, ...]]
OneModel = Converted[PathLike | LoadedModel, ModelSource]
MaybeModel = Converted[PathLike | LoadedModel | None, ModelSource | None]
LoopsOrAutoOption = Converted[
    Literal["auto"] | int | Sequence[int] | None, Literal["auto"] | tuple[int, ...] | None
]
TaskName = str | Callable[..., Any]  # in Python, a task may be given as a function
MODEL = "The folder of a model or a run, or a hub name."
LOOPS = "One count for all looped stages, or one for each."
DEVICE = "The device, such as cpu, cuda, cuda:1 or mps."
INT8 = "Use 8-bit weights: a language model's, or an encoder's graph from shrink --int8."
QUIET = "Show only warnings and the result."
ROW_FILES = "A CSV, TSV, workbook, JSON, Parquet, CoNLL or SQuAD file."
OUT = "The file to write: .csv, .tsv, .xlsx or .parquet."
ENCODING = "The encoding of the text files, such as cp1251."
OR_MODEL = "Or a loaded model, which is left as it is."
OR_ROWS = "Or the rows themselves: pairs, records, a data frame, or a list of texts."


def option(
    help: str,
    default: Any = None,
    *,
    unset: object = None,
    repeats: bool = False,
    in_python: str = "",
) -> Any:
    """Declares an option, which is a flag and a keyword.

    `unset` says what a default of None stands for, `repeats` that each value needs its own flag,
    and `in_python` what the keyword takes beyond the flag.
    """
    metadata = {"help": help, "unset": unset, "repeats": repeats, "in_python": in_python}
    return dataclasses.field(default=default, metadata=metadata)


def keyword(help: str) -> Any:
    """Declares an option of the Python function alone, since no flag could hold its value."""
    return dataclasses.field(default=None, metadata={"help": help, "is_keyword": True})


def flag_fields(options: Any) -> list[dataclasses.Field[Any]]:
    """Returns the fields of an options class that the command line has too."""
    return [field for field in dataclasses.fields(options) if "is_keyword" not in field.metadata]


def required(help: str, *, in_python: str = "") -> Any:
    """Declares an option that has no default."""
    return option(help, dataclasses.MISSING, in_python=in_python)


def argument(
    help: str, *, default: Any = dataclasses.MISSING, kw_only: bool = False, in_python: str = ""
) -> Any:
    """Declares an option that is given by its position."""
    metadata = {"help": help, "is_argument": True, "in_python": in_python}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


# They are not declared frozen, since mypy would then lose a `Converted` that a class inherits.
@dataclass_transform(kw_only_default=True, field_specifiers=(required, argument))
class Options(Record):
    """A base for declarations of options. Each subclass is a frozen dataclass."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    group: ClassVar[str]  # the heading of options that several commands share
    defaults: ClassVar[Mapping[str, object]] = {}  # a command's own `unset` for shared options
    unlabelled: ClassVar[tuple[str, ...]] = ()  # the options whose tuples do not end in a label

    def __init_subclass__(cls, kw_only: bool = True) -> None:
        dataclass(cls, frozen=True, kw_only=kw_only)


class CommandOptions(Options):
    """Every command's options derive from this class. Its docstring is its line in the help."""

    quiet: bool = option(QUIET, False)

    @property
    def only_converts(self) -> bool:
        """Whether a model is to be written without training, and so needs no data."""
        return False

    @property
    def has_command_line(self) -> bool:
        """Whether flags could say the same, which they cannot of a config from Python."""
        return True


class PluginOptions(Options):
    group = "plugin"

    plugin: Paths = option(
        "A Python file that registers parts of your own. Repeatable.", (), repeats=True
    )


class FileOptions(Options):
    encoding: str | None = option(ENCODING, unset="detected")


class ModelUse(PluginOptions, FileOptions, CommandOptions, kw_only=False):
    """The options of a command that serves several kinds of model."""

    model: OneModel = argument(MODEL, in_python=OR_MODEL)
    _: KW_ONLY
    device: str = option(DEVICE, "auto")

    def refuse(self, noun: str, *names: str) -> None:
        """Refuses these options, which mean nothing to this kind of model, if they are given."""
        for name in names:
            require(
                getattr(self, name) in (getattr(type(self), name), ()),
                f"{self.model} is {noun}, so it takes no {flag(name)}",
            )


class Prediction(ModelUse, kw_only=False):
    """The options of `predict` that are no one application's."""

    file: Converted[object, Path | object] = argument(
        ROW_FILES, in_python="Or texts, pairs, records or a data frame."
    )
    out: MaybePath = option(f"{OUT} Or .npy, for embeddings.", unset=Path("-"))
    loops: MaybeMany[int] = option(LOOPS, unset="as written; for a reasoner auto")


class Scoring(ModelUse, kw_only=False):
    """The options of `eval` that are no one application's."""

    data: Files = option(
        "Files or folders.",
        (),
        unset="what the run held out, except for an encoder",
        in_python=OR_ROWS,
    )
    field: str | None = option("The field or column with the text.", unset="text, or else content")
    loops: LoopsOrAutoOption = option(f"{LOOPS} Or auto.", unset="as written; for a reasoner auto")


class Plots(Options, kw_only=False):
    """The options of `eval` for a sweep over loop counts."""

    max_loops: LoopCount | None = option(
        "The end of the sweep.", unset="as written; for a learner five times that, and at least 100"
    )
    out: MaybePath = option("The folder for the plots.", unset="plots, in the model's folder")

    def plots_folder(self, model: Path | None) -> Path:
        """Returns where the plots go: never in a new folder that would hide a hub model's name."""
        return self.out or (model if model and model.is_dir() else Path()) / "plots"
