"""`loopfold eval` and `loopfold predict` run these functions for a reasoner."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from loopfold.config.options import Result
from loopfold.config.schedule import LoopsOrAuto
from loopfold.data.in_memory import as_file, plain_value
from loopfold.data.tables.rows import Row, RowFile
from loopfold.data.tables.writing import opened_sheet
from loopfold.errors import require
from loopfold.files import make_folder
from loopfold.progress import progress
from loopfold.reasoning.files import open_prompts, read_written, rows_of
from loopfold.reasoning.grades import Grade, accuracy_by_passes, grade, scores, symbol_accuracy
from loopfold.reasoning.model import Reasoner, Solution
from loopfold.reasoning.options import MOST_CELLS, PROBLEMS, ReasonerPrediction, ReasonerScoring
from loopfold.reasoning.sources import (
    HELD_OUT,
    LengthCurriculum,
    TaskGenerator,
    by_length,
    distinct,
    were_trained_on,
)
from loopfold.reasoning.tasks import TASKS
from loopfold.report.text import table

log = logging.getLogger(__name__)

SEED = 0  # validation draws its problems with another
ROWS_AT_ONCE, MAX_LENGTHS_SHOWN = 4096, 40
FEWEST_PROBLEMS = 20  # at each length, however large they are
SWEPT_COUNTS, SWEPT_LENGTHS = 24, 8

Grades = Mapping[int, Sequence[Grade]]


def evaluate_reasoner(model: Reasoner, options: ReasonerScoring) -> Result:
    """Scores exact answers at each length, on files or on fresh problems of a task."""
    options.refuse("a reasoner", "field")
    if not options.sweep:
        options.refuse("scored without --sweep", "max_loops", "out")
    require(model.looped or not options.sweep, f"{options.model} has no loop to sweep")
    on_files = options.data or not (options.task or model.problems.task)
    groups = _from_files(model, options) if on_files else _from_task(model, options)
    problems = list(chain(*groups.values()))
    for problem in problems:  # a bad row is found before the long work
        model.tokenizer.prompt(problem)
        model.tokenizer.answer(problem, 0)
    if options.sweep:
        make_folder(options.plots_folder(options.model.path))
    grades: dict[int, list[Grade]] = {}
    with progress("solving", options.quiet) as report:
        for length, group in groups.items():
            report(len(grades) / len(groups), f"length {length}")
            grades[length] = grade(model, group, options.loops or "auto", options.threshold)
    result = _scores(model, grades) | (
        _sweep(model, groups, grades, options) if options.sweep else {}
    )
    folder = options.model.path
    if options.data and folder and any(seen := were_trained_on(folder, problems)):
        log.warning("%s of these %s problems were trained on.", sum(seen), len(seen))
        pairs = zip(chain(*grades.values()), seen, strict=True)
        new = [one.is_right for one, was_seen in pairs if not was_seen]
        result |= {"trained_on": sum(seen), "accuracy_on_the_others": fmean(new) if new else None}
    return result


def _from_files(model: Reasoner, options: ReasonerScoring) -> LengthCurriculum:
    options.refuse("scored on a file", "task", "lengths", "problems")
    folder, files = options.model.path, options.data
    if not files and folder and (folder / HELD_OUT).exists():
        options.refuse("scored on its held-out problems", "text", "target", "header")
        files = (folder / HELD_OUT,)
    require(files, "name a file of prompts and completions in --data")
    notation = model.notation(options.grid)
    return by_length(distinct(map(notation.read, read_written(files, options.reading))), notation)


def _from_task(model: Reasoner, options: ReasonerScoring) -> LengthCurriculum:
    options.refuse("scored on a task", "encoding", "text", "target", "header", "grid")
    trained = model.problems
    require(
        options.task or trained.task in TASKS,  # a stored file never names code to run
        f"{options.model} was trained on a task of your own; give it again in --task",
    )
    task = TaskGenerator(options.task or trained.task or "")
    lengths = sorted(set(options.lengths)) or task.traits.multiples(trained.max_length, (1, 2, 4))
    for length in lengths:
        task.require_length(length)
    groups = {}
    for length in lengths:
        first = task.fresh(length, 1, SEED, trained)
        require(
            first, f"training may have seen every problem of length {length}; give a longer one"
        )
        size = len(model.tokenizer.prompt(first[0]).ids)
        usual = max(FEWEST_PROBLEMS, MOST_CELLS // size) if trained.aligned else PROBLEMS
        wanted = options.problems or min(PROBLEMS, usual)
        groups[length] = task.fresh(length, wanted, SEED, trained)
        if (found := len(groups[length])) < wanted:
            log.info("Length %s has only %s problems that training never sees.", length, found)
    return groups


def _scores(model: Reasoner, grades: Grades) -> Result:
    rows: dict[int, list[Any]] = {
        length: [
            fmean(one.is_right for one in own),
            symbol_accuracy(own),
            fmean(one.loss for one in own),
            fmean(one.solution.passes for one in own),
            sum(not one.solution.settled for one in own),
        ]
        for length, own in grades.items()
    }
    cells = [[n, len(grades[n]), *row[:3], f"{row[3]:.1f}", row[4]] for n, row in rows.items()]
    shown = cells[:: -1 - (len(cells) - 1) // MAX_LENGTHS_SHOWN][::-1]  # always with the longest
    header = ["length", "problems", "accuracy", "by symbol", "loss", "passes", "unsettled"]
    return {
        "table": table([header, *shown]),
        "problems": sum(map(len, grades.values())),
        **scores(grades, model.problems),
        "unsettled": sum(row[4] for row in rows.values()),
        "accuracy_by_length": {str(length): row[0] for length, row in rows.items()},
        "symbol_accuracy_by_length": {str(length): row[1] for length, row in rows.items()},
        "passes_by_length": {str(length): row[3] for length, row in rows.items()},
    }


def _sweep(
    model: Reasoner, groups: LengthCurriculum, grades: Grades, options: ReasonerScoring
) -> Result:
    """Plots the exact match against fixed passes, up to the most that each length took."""
    from loopfold.report.charts import Curve, lines, save_png

    lengths = list(groups)[:: -1 - (len(groups) - 1) // SWEPT_LENGTHS][::-1]
    curves: dict[int, Curve] = {}
    with progress("sweeping", options.quiet) as report:
        for length in lengths:
            report(len(curves) / len(lengths), f"length {length}")
            most = options.max_loops or max(one.solution.passes for one in grades[length])
            counts = sorted({round(n) for n in np.geomspace(1, most, SWEPT_COUNTS)})
            curves[length] = Curve(counts, accuracy_by_passes(model, groups[length], counts))
    named = {f"length {length}": curve for length, curve in curves.items()}
    path = options.plots_folder(options.model.path) / "passes.png"
    save_png(path, lines("Exact match against passes", named, "passes", "accuracy", "log", "share"))
    by_passes = {
        str(n): dict(zip(map(str, one.x), one.y, strict=True)) for n, one in curves.items()
    }
    return {"plot": str(path), "accuracy_by_passes": by_passes}


def predict_file(model: Reasoner, options: ReasonerPrediction) -> Result:
    """Answers each row of a file, in `out` or else in the result."""
    if not isinstance(options.file, Path):
        with as_file(_as_records(options.file), "the prompts") as path:
            return predict_file(model, replace(options, file=path))
    require(not options.out or options.out.suffix.lower() != ".npy", ".npy is for embeddings")
    file, notation = open_prompts(options.file, options.reading), model.notation(options.grid)
    for _, written in rows_of(file, options.reading, answered=False):
        model.tokenizer.prompt(notation.read(written))  # a bad row is found before any is written
    if options.out is None:
        found = [solution for _, solution in _solved(model, file, options)]
        return {
            "rows": file.count,
            "unsettled": sum(not one.settled for one in found),
            "predictions": [one.answer for one in found],
            "passes": [one.passes for one in found],
        }
    done = unsettled = 0
    with (
        opened_sheet(options.out) as sheet,
        progress("solving", options.quiet or sheet.is_terminal) as report,
    ):
        sheet.write_header(file.names, ["prediction", "passes"])
        for done, (row, one) in enumerate(_solved(model, file, options), 1):
            sheet.write([*row.cells, one.answer, one.passes])
            unsettled += not one.settled
            report(done / file.count, f"{done:,} rows")
    if unsettled:
        log.warning("%s of %s problems reached the limit on passes unsettled.", unsettled, done)
    return {"out": str(options.out), "rows": done, "unsettled": unsettled}


def _solved(
    model: Reasoner, file: RowFile, options: ReasonerPrediction
) -> Iterator[tuple[Row, Solution]]:
    rows, notation = rows_of(file, options.reading, answered=False), model.notation(options.grid)
    loops: LoopsOrAuto = options.loops or "auto"
    while some := list(islice(rows, ROWS_AT_ONCE)):
        found = model.solve_written([written for _, written in some], notation, loops)
        yield from zip((row for row, _ in some), found, strict=True)


def _as_records(rows: Any) -> Any:
    """Names the prompts that are lists or arrays, which would be taken for rows of columns."""
    if (not isinstance(rows, list) and getattr(rows, "ndim", 0) < 2) or hasattr(rows, "columns"):
        return rows
    is_bare = [isinstance(row, list) or hasattr(row, "ndim") for row in rows]
    return [{"prompt": plain_value(row)} for row in rows] if all(is_bare) else rows
