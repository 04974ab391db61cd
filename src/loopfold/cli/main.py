"""The entry point."""

import json
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import loopfold
from loopfold.cli.flags import parse
from loopfold.errors import Interrupted, LoopfoldError, suggest
from loopfold.launch import keep_freed_memory, launched_rank
from loopfold.registry import COMMANDS, Command, find
from loopfold.report.sheet import STANDARD_OUTPUT
from loopfold.report.text import BETWEEN_TEXTS, format_number, show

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
        if arguments[: len(name.split())] == name.split():
            keywords, common = parse(command.options_class(), name, arguments[len(name.split()) :])
            log.setLevel(logging.WARNING if common.quiet else logging.INFO)
            log.setLevel(logging.ERROR if launched_rank() else log.level)
            return _call(command, keywords, common.json)
    if not arguments or arguments[-1] in ("-h", "--help", "help"):
        return _overview(), 0
    typed = " ".join(word for word in arguments[:2] if not word.startswith("-")) or arguments[0]
    raise LoopfoldError(f"unknown command {typed!r}; {suggest(typed, COMMANDS)}")


def _call(command: Command, keywords: dict[str, Any], as_json: bool) -> tuple[str, int]:
    """Rows and generated text go to standard output as they come, unless JSON is wanted."""
    declared = {one.name: one.metadata.get("unset") for one in fields(command.options_class())}
    if declared.get("out") == STANDARD_OUTPUT and not as_json:
        keywords.setdefault("out", STANDARD_OUTPUT)
    if "stream" in declared:
        keywords["stream"] = keywords.get("stream", True) and not as_json
    keep_freed_memory()
    result = find(command.function)(**keywords)
    if keywords.get("stream") or result.get("out") == str(STANDARD_OUTPUT):
        return "", 0
    return json.dumps(result) if as_json else _as_text(result), int(result.get("met") is False)


def _overview() -> str:
    lines = [f"  {name:15}{one.options_class().__doc__}" for name, one in COMMANDS.items()]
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
