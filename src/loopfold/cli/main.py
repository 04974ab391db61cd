"""The entry point."""

import json
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import loopfold
from loopfold.cli.flags import parse
from loopfold.commands.compare import options as study_options
from loopfold.config import options
from loopfold.encoders import options as encoder_options
from loopfold.errors import Interrupted, LoopfoldError, suggest
from loopfold.icl.options import TrainICL
from loopfold.progress import launched_rank
from loopfold.report.sheet import STANDARD_OUTPUT
from loopfold.report.text import BETWEEN_TEXTS, format_number, show
from loopfold.tabular import options as table_options


class Command(NamedTuple):
    options: type
    job: str  # its name in the package, which imports it only when it is run
    streams: bool = False  # to standard output, unless it has --out or --json


COMMANDS = {
    "plan": Command(options.Plan, "plan"),
    "prepare": Command(options.Prepare, "prepare"),
    "train lm": Command(options.TrainLM, "train_lm"),
    "train mlm": Command(encoder_options.TrainMLM, "train_mlm"),
    "train electra": Command(encoder_options.TrainElectra, "train_electra"),
    "train icl": Command(TrainICL, "train_icl"),
    "train table": Command(table_options.TrainTable, "train_table"),
    "finetune": Command(encoder_options.Finetune, "finetune"),
    "shrink": Command(encoder_options.Shrink, "shrink"),
    "predict": Command(encoder_options.Predict, "predict", streams=True),
    "table": Command(table_options.Table, "table", streams=True),
    "compare": Command(study_options.Compare, "compare"),
    "report": Command(study_options.Report, "write_report"),
    "eval": Command(options.Evaluate, "evaluate"),
    "generate": Command(options.Generate, "generate"),
    "import moeut": Command(options.ImportMoeut, "import_moeut"),
    "export": Command(options.Export, "export"),
}
_DRAWN = ("diagram", "table")  # results that are text to be shown as it is, above the figures


class _ToStderr(logging.Handler):
    """Looks up stderr for each message, because a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    log, handler = logging.getLogger("loopfold"), _ToStderr()
    log.addHandler(handler)
    try:
        text, status = _run(list(sys.argv[1:] if arguments is None else arguments), log)
        if text and not launched_rank():
            show(text)
    except LoopfoldError as error:
        print(f"loopfold: {error}", file=sys.stderr)
        return 2
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's exit complains
        return 141
    finally:
        log.removeHandler(handler)
    return status


def _run(arguments: list[str], log: logging.Logger) -> tuple[str, int]:
    """What to print, and the exit status: 1 for a goal that was missed."""
    if arguments == ["--version"]:
        return f"loopfold {loopfold.__version__}", 0
    for name, command in COMMANDS.items():
        words = name.split()
        if arguments[: len(words)] == words:
            keywords, flags = parse(command.options, name, arguments[len(words) :])
            as_json = flags.json
            log.setLevel(logging.WARNING if flags.quiet else logging.INFO)
            log.setLevel(logging.ERROR if launched_rank() else log.level)
            if command.streams and not as_json:
                keywords["out"] = keywords["out"] or STANDARD_OUTPUT
            if "stream" in keywords:
                keywords["stream"] = keywords["stream"] is not False and not as_json
            result = getattr(loopfold, command.job)(**keywords)
            to_output = command.streams and result.get("out") == str(STANDARD_OUTPUT)
            if to_output or keywords.get("stream"):
                return "", 0
            status = int(result.get("met") is False)
            return json.dumps(result) if as_json else _as_text(result), status
    if not arguments or arguments[-1] in ("-h", "--help", "help"):
        return _overview(), 0
    typed = " ".join(word for word in arguments[:2] if not word.startswith("-")) or arguments[0]
    raise LoopfoldError(f"unknown command {typed!r}; {suggest(typed, COMMANDS)}")


def _overview() -> str:
    lines = [f"  {name:15}{command.options.__doc__}" for name, command in COMMANDS.items()]
    usage = "usage: loopfold COMMAND [OPTIONS]"
    return "\n".join([usage, "", loopfold.__doc__, "", *lines, "", "Every command takes --help."])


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
    table = "\n".join(f"{name:{max(map(len, rows))}}  {value}" for name, value in rows.items())
    return "\n\n".join([*drawn, table])
