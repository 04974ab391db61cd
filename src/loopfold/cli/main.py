"""The `loopfold` command: finds the function that a command line names, and prints its result."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import loopfold
from loopfold.cli.flags import parse
from loopfold.cli.options import (
    Compare,
    Evaluate,
    Export,
    ImportMoeut,
    Plan,
    Predict,
    Prepare,
    Report,
)
from loopfold.command import showing_log
from loopfold.config.options import Options, Result
from loopfold.data.tables.writing import STANDARD_OUTPUT
from loopfold.encoders.options import Finetune, Shrink, TrainElectra, TrainMLM
from loopfold.errors import Interrupted, LoopfoldError, first_line, require, suggest
from loopfold.files import DISK_FULL
from loopfold.icl.options import TrainICL
from loopfold.language.options import Generate, TrainLM
from loopfold.launch import keep_freed_memory, launched_rank
from loopfold.progress import tell
from loopfold.reasoning.options import TrainReasoning
from loopfold.report.text import BETWEEN_TEXTS, format_number, show
from loopfold.tabular.options import Table, TrainTable
from loopfold.training.signals import raising_signals


class Command(NamedTuple):
    """A command's options, and its function, which is imported only when it is asked for."""

    options: type[Options]
    function: Callable[[], Callable[..., Result]]


COMMANDS = {
    "plan": Command(Plan, lambda: loopfold.plan),
    "prepare": Command(Prepare, lambda: loopfold.prepare),
    "train lm": Command(TrainLM, lambda: loopfold.train_lm),
    "train reasoning": Command(TrainReasoning, lambda: loopfold.train_reasoning),
    "train mlm": Command(TrainMLM, lambda: loopfold.train_mlm),
    "train electra": Command(TrainElectra, lambda: loopfold.train_electra),
    "train icl": Command(TrainICL, lambda: loopfold.train_icl),
    "train table": Command(TrainTable, lambda: loopfold.train_table),
    "finetune": Command(Finetune, lambda: loopfold.finetune),
    "shrink": Command(Shrink, lambda: loopfold.shrink),
    "predict": Command(Predict, lambda: loopfold.predict),
    "table": Command(Table, lambda: loopfold.table),
    "compare": Command(Compare, lambda: loopfold.compare),
    "report": Command(Report, lambda: loopfold.write_report),
    "eval": Command(Evaluate, lambda: loopfold.evaluate),
    "generate": Command(Generate, lambda: loopfold.generate),
    "import moeut": Command(ImportMoeut, lambda: loopfold.import_moeut),
    "export": Command(Export, lambda: loopfold.export),
}
_DRAWN = ("diagram", "table")  # results that are text to be shown as it is, above the figures


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    try:
        with _standard_output():
            text, status = _run(list(sys.argv[1:] if arguments is None else arguments))
            if text and not launched_rank():
                show(text)
    except LoopfoldError as error:
        tell(f"loopfold: {error}")
        return 2
    except Interrupted as stop:
        tell(stop)
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:  # Python's exit would try again, complain and change the status
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return status


@contextmanager
def _standard_output() -> Iterator[None]:
    """Gives a message if standard output is closed, or leads to a full disk."""
    require(sys.stdout, "standard output is closed; send it to /dev/null instead")
    try:
        try:
            yield
        except SystemExit:  # after --help
            sys.stdout.flush()
            raise
    except OSError as error:
        require(
            error.errno not in DISK_FULL,
            f"cannot write the output: {first_line(error)}; free some disk space and run the "
            "command again",
        )
        raise


def _run(arguments: list[str]) -> tuple[str, int]:
    """Returns what to print, and the exit status, which is 1 for a goal that was missed."""
    if arguments == ["--version"]:
        return f"loopfold {loopfold.__version__}", 0
    for name, command in COMMANDS.items():
        if arguments[: len(name.split())] == name.split():
            keywords, common = parse(command.options, name, arguments[len(name.split()) :])
            with showing_log(common.quiet, always=True):
                return _call(command, keywords, common.json)
    if not arguments or (len(arguments) <= 2 and arguments[-1] in ("-h", "--help", "help")):
        return _overview(), 0
    typed = " ".join(word for word in arguments[:2] if not word.startswith("-")) or arguments[0]
    raise LoopfoldError(f"unknown command {typed!r}; {suggest(typed, COMMANDS)}")


def _call(command: Command, keywords: dict[str, Any], as_json: bool) -> tuple[str, int]:
    """Calls the function. Rows and generated text are printed as they come, unless as JSON."""
    declared = {one.name: one.metadata.get("unset") for one in fields(command.options)}
    writes_rows = declared.get("out") == STANDARD_OUTPUT
    if writes_rows and not as_json and _is_standard_output(keywords.get("out")):
        keywords["out"] = STANDARD_OUTPUT
    if "stream" in declared:
        keywords["stream"] = keywords.get("stream", True) and not as_json
    keep_freed_memory()
    function = command.function()
    with raising_signals("Stopped.") if writes_rows else nullcontext():
        result = function(**keywords)  # `takes` makes its options object from these
    if keywords.get("stream") or result.get("out") == str(STANDARD_OUTPUT):
        return "", 0
    return json.dumps(result) if as_json else _as_text(result), int(result.get("met") is False)


def _is_standard_output(out: Any) -> bool:
    """Returns whether rows go to standard output, perhaps under a name such as /dev/stdout."""
    with suppress(OSError, TypeError, ValueError):
        return out is None or os.path.samestat(Path(out).stat(), os.fstat(sys.stdout.fileno()))
    return False


def _overview() -> str:
    lines = [f"  {name:17}{one.options.__doc__}" for name, one in COMMANDS.items()]
    usage = "usage: loopfold COMMAND [OPTIONS]"
    return "\n".join(
        [
            usage,
            "",
            (loopfold.__doc__ or "").partition("\n")[0],
            "",
            *lines,
            "",
            "Every command takes --help.",
        ]
    )


def _as_text(result: dict[str, Any]) -> str:
    if "summary" in result:
        return result["summary"]
    if "texts" in result:
        return BETWEEN_TEXTS.join(result["texts"])
    drawn = [result[name] for name in _DRAWN if name in result]
    rows = {
        name.replace("_", " "): format_number(value)
        for name, value in result.items()
        if name not in _DRAWN and not isinstance(value, list | dict)
    }
    for name in (name for name in result if name.endswith("_by_source")):
        metric = name.removesuffix("_by_source").replace("_", " ")
        rows |= {f"{metric} of {path}": format_number(own) for path, own in result[name].items()}
    table = "\n".join(f"{name:{max(map(len, rows))}}  {value}" for name, value in rows.items())
    return "\n\n".join([*drawn, table])
