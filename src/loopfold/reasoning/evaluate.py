"""`loopfold eval` and `loopfold predict` run these functions for a reasoner."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean

from loopfold.config.options import Prediction, Result
from loopfold.config.schedule import LoopsOrAuto
from loopfold.data.in_memory import as_file
from loopfold.data.tables.grid import Hints
from loopfold.data.tables.rows import RowFile
from loopfold.data.tables.writing import opened_sheet
from loopfold.errors import require
from loopfold.progress import progress
from loopfold.reasoning.model import Problem, Reasoner, Solution, accuracies, matches
from loopfold.reasoning.options import PROBLEMS, ReasonerScoring
from loopfold.reasoning.sources import (
    HELD_OUT,
    TaskGenerator,
    by_length,
    read_problems,
    rows_of,
    were_trained_on,
)
from loopfold.reasoning.tasks import TASKS
from loopfold.report.text import table

log = logging.getLogger(__name__)

SEED = 0  # validation draws its problems with another
ROWS_AT_ONCE, MAX_LENGTHS_SHOWN = 4096, 40


def evaluate_reasoner(model: Reasoner, options: ReasonerScoring) -> Result:
    """Scores exact answers at each length, on files or on fresh problems of a task."""
    options.refuse("a reasoner", "field")
    on_files = options.data or not (options.task or model.problems.task)
    groups = _from_files(model, options) if on_files else _from_task(model, options)
    problems = [problem for group in groups.values() for problem in group]
    for problem in problems:  # a bad row is found before the long work
        model.encode(problem)
        model.tokenizer.symbol_ids(problem.answer, problem.place)
    solved: dict[int, list[Solution]] = {}
    with progress("solving", options.quiet) as report:
        for length, group in groups.items():
            report(len(solved) / len(groups), f"length {length}")
            solved[length] = model.solutions(group, options.loops or "auto", options.threshold)
    right = {length: matches(group, solved[length]) for length, group in groups.items()}
    result = _scores(right, solved, model.problems.max_length)
    folder = options.model.path
    if options.data and folder and any(seen := were_trained_on(folder, problems)):
        log.warning("%s of these %s problems were trained on.", sum(seen), len(seen))
        marks = (mark for group in right.values() for mark in group)
        new = [mark for mark, was_seen in zip(marks, seen, strict=True) if not was_seen]
        result |= {"trained_on": sum(seen), "accuracy_on_the_others": fmean(new) if new else None}
    return result


def _from_files(model: Reasoner, options: ReasonerScoring) -> dict[int, list[Problem]]:
    options.refuse("scored on a file", "task", "lengths", "problems")
    folder, files = options.model.path, options.data
    if not files and folder and (folder / HELD_OUT).exists():
        files = (folder / HELD_OUT,)
    require(files, "name a file of prompts and completions in --data")
    problems = read_problems(files, options.encoding)
    return by_length(problems, model.problems.unit)


def _from_task(model: Reasoner, options: ReasonerScoring) -> dict[int, list[Problem]]:
    options.refuse("scored on a task", "encoding")
    trained, wanted = model.problems, options.problems or PROBLEMS
    require(
        options.task or trained.task in TASKS,  # a stored file never names code to run
        f"{options.model} was trained on a task of your own; give it again in --task",
    )
    task = TaskGenerator(options.task or trained.task or "")
    lengths = sorted(set(options.lengths or task.multiples(trained.max_length, (1, 2, 4))))
    for length in lengths:
        task.require_length(length)
    groups = {length: task.fresh(length, wanted, SEED, trained) for length in lengths}
    for length, group in groups.items():
        require(
            group, f"training may have seen every problem of length {length}; give a longer one"
        )
        if len(group) < wanted:
            log.info("Length %s has only %s problems that training never sees.", length, len(group))
    return groups


def _scores(
    right: Mapping[int, Sequence[bool]], solved: Mapping[int, Sequence[Solution]], max_length: int
) -> Result:
    accuracy = {length: fmean(marks) for length, marks in right.items()}
    passes = {length: fmean(one.passes for one in group) for length, group in solved.items()}
    unsettled = {length: sum(not one.settled for one in group) for length, group in solved.items()}
    rows = [[n, len(right[n]), accuracy[n], f"{passes[n]:.1f}", unsettled[n]] for n in right]
    shown = rows[:: -1 - (len(rows) - 1) // MAX_LENGTHS_SHOWN][::-1]  # always with the longest
    return {
        "table": table([["length", "problems", "accuracy", "passes", "unsettled"], *shown]),
        "problems": sum(map(len, right.values())),
        **accuracies(right, max_length),
        "unsettled": sum(unsettled.values()),
        "accuracy_by_length": {str(length): value for length, value in accuracy.items()},
        "passes_by_length": {str(length): value for length, value in passes.items()},
    }


def predict_file(model: Reasoner, options: Prediction) -> Result:
    """Answers each row of a file, in `out` or else in the result."""
    if not isinstance(options.file, Path):
        with as_file(options.file, "the prompts") as path:
            return predict_file(model, replace(options, file=path))
    require(not options.out or options.out.suffix.lower() != ".npy", ".npy is for embeddings")
    file = RowFile(options.file, encoding=options.encoding, hints=Hints(asked=True))
    loops: LoopsOrAuto = options.loops or "auto"
    for _, problem in rows_of(file, answered=False):  # a bad row is found before any is written
        model.encode(problem)
    if options.out is None:
        found = model.solutions([problem for _, problem in rows_of(file, answered=False)], loops)
        return {
            "rows": file.count,
            "unsettled": sum(not one.settled for one in found),
            "predictions": [one.answer for one in found],
            "passes": [one.passes for one in found],
        }
    rows, done, unsettled = rows_of(file, answered=False), 0, 0
    with (
        opened_sheet(options.out) as sheet,
        progress("solving", options.quiet or sheet.is_terminal) as report,
    ):
        sheet.write_header(file.names, ["prediction", "passes"])
        while some := list(islice(rows, ROWS_AT_ONCE)):
            found = model.solutions([problem for _, problem in some], loops)
            for (row, _), one in zip(some, found, strict=True):
                sheet.write([*row.cells, one.answer, one.passes])
            done, unsettled = done + len(some), unsettled + sum(not one.settled for one in found)
            report(done / file.count, f"{done:,} rows")
    if unsettled:
        log.warning("%s of %s problems reached the limit on passes unsettled.", unsettled, done)
    return {"out": str(options.out), "rows": done, "unsettled": unsettled}
