"""`loopfold predict`, and `loopfold eval` for an encoder."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from loopfold.config.encoder import Head
from loopfold.config.options import Result
from loopfold.encoders.opening import open_columns, pair_tokenizer_of
from loopfold.encoders.options import EncoderPrediction, EncoderScoring, Serving
from loopfold.encoders.tasks.running import Scorer, any_task, labelled_task, note_cuts, served
from loopfold.encoders.tasks.task import Example, Task
from loopfold.errors import LoopfoldError, require
from loopfold.models.encoder import Encoder
from loopfold.progress import progress
from loopfold.report.sheet import opened_sheet, require_room


def predict_file(model: Encoder, options: EncoderPrediction) -> Result:
    out = options.out
    head = _task_head(model, options)
    columns = open_columns(options.file, options, head, labelled=False)
    task = any_task(
        columns, head, pair_tokenizer_of(model, options.model, options.max_length, columns.task)
    )
    result: Result = {"rows": columns.file.count, "cut": 0}
    if out is None:
        for example, logits in _served(model, task, options, result):
            for name, value in task.answer(example, logits).items():
                result.setdefault(name.removesuffix("s") + "s", []).append(value)
        return result
    require_room(out, (row.cells for row in columns.file), columns.file.count)
    with opened_sheet(out) as sheet:
        # A bar would mix with the rows.
        shown = replace(options, quiet=options.quiet or sheet.is_terminal)
        for number, (example, logits) in enumerate(_served(model, task, shown, result)):
            cells = task.cells(task.answer(example, logits))
            if number == 0:
                sheet.write_header(columns.file.names, list(cells))
            sheet.write([*example.row.cells, *cells.values()])
    return {"out": str(out), **result}


def evaluate_encoder(model: Encoder, options: EncoderScoring) -> Result:
    options.refuse("an encoder", "field")
    head = _task_head(model, options)
    if head is None:
        raise LoopfoldError(
            f"{options.model} has no head for a task, so there is nothing to score; give it one "
            "with finetune"
        )
    require(options.data, "name a labelled file in --data")
    tokenizer = pair_tokenizer_of(model, options.model, options.max_length, head.task)
    tasks = [labelled_task(open_columns(p, options, head), head, tokenizer) for p in options.data]
    for task in tasks:  # a bad label is found before the long work
        for row in task.columns.file:
            task.gold(row)
    scorer, counts = Scorer(), {"cut": 0}
    for task in tasks:
        for example, logits in _served(model, task, options, counts):
            scorer.add(task, example, logits)
    return {"task": head.task, **scorer.scores(tasks[0]), "rows": scorer.rows, **counts}


def _task_head(model: Encoder, options: Serving) -> Head | None:
    head = model.settings.head
    if options.abstain is not None:
        if head is None or head.task != "answer":
            raise LoopfoldError("--abstain is for models that answer questions")
        head = replace(head, abstains=options.abstain)
    return None if head is None or head.pretrains else head


def _served(
    model: Encoder, task: Task, options: EncoderPrediction | EncoderScoring, counts: dict[str, Any]
) -> Iterator[tuple[Example, list[Tensor]]]:
    """Shows progress, and adds the rows that were cut to `counts`."""
    if options.loops == "auto":
        raise LoopfoldError("--loops auto is not for encoders; give a count")
    file, cut = task.columns.file, 0
    with progress("predicting", options.quiet) as report:
        for done, (example, logits) in enumerate(served(model, task, file, options.loops), 1):
            report(done / file.count, f"{done:,} rows")
            cut += example.cut
            yield example, logits
    counts["cut"] += cut
    note_cuts(cut, file.count, task.tokenizer)
