"""From the records of a run or a study to its report.html."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from loopfold.errors import require
from loopfold.files import read_record, write_text
from loopfold.models.folder import CONFIG, read_config
from loopfold.report.base_names import base_name, shareable_keys
from loopfold.report.html import as_html
from loopfold.report.page import Run, ladder_page, run_page, study_page
from loopfold.training.run_folder import METRICS, PROBE, RECORD, REPORT, RunFolder


def write_run_report(folder: Path, record: dict[str, Any]) -> Element:
    return _written(folder, run_page(_run(folder, record)))


def write_ladder_report(folder: Path, record: dict[str, Any]) -> Element:
    require(
        record["result"]["budgets"],
        f"{folder} has finished no budget yet; run its command again, and then report",
    )
    return _written(folder, ladder_page(record["result"], record["command"]))


def write_study_report(folder: Path, record: dict[str, Any]) -> Element:
    runs = {
        row["layout"]: [
            _run(folder / name, RunFolder(folder / name).record)
            for name in row["runs"]
            if (folder / name / RECORD).exists()
        ]
        for row in record["result"]["ranking"]
    }
    is_timed = bool(record["settings"].get("minutes"))
    return _written(folder, study_page(record["result"], runs, record["command"], is_timed))


def _written(folder: Path, page: Element) -> Element:
    write_text(folder / REPORT, as_html(page))
    return page


def _run(folder: Path, record: dict[str, Any]) -> Run:
    saved = folder / CONFIG  # a learner's loops change as it trains
    require(
        saved.exists() or "model" in record["settings"],
        f"{folder} has no model yet; run its command again, and then report",
    )
    plain = read_record(saved) if saved.exists() else record["settings"]["model"]
    plain.pop("model", None)  # its kind
    probed = record.get("result") and (folder / PROBE).exists()
    log = list(_log(folder / METRICS))
    names = shareable_keys(key for entry in log for key in entry)
    return Run(
        read_config(plain, saved),
        [{names[key]: value for key, value in entry.items()} for entry in log],
        _shareable(record.get("result") or {}),
        read_record(folder / PROBE) if probed else {},
        record.get("command", ""),
    )


def _shareable(result: dict[str, Any]) -> dict[str, Any]:
    """A summary may name the run's folder, which is where its plot is."""
    if "summary" not in result or "plot" not in result:
        return result
    folder = result["plot"].removesuffix(base_name(result["plot"]))[:-1]
    summary = result["summary"].replace(folder, base_name(folder)) if folder else result["summary"]
    return result | {"summary": summary}


def _log(path: Path) -> Iterator[dict[str, float]]:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield json.loads(line)
        except (ValueError, RecursionError):
            # A run that is alive, or was killed, may have half a last line.
            require(not line.endswith(b"\n"), f"{path}, line {number} is damaged; remove the line")
