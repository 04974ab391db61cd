"""`loopfold predict`, and `loopfold eval` for an encoder."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from loopfold.config.encoder import Head
from loopfold.config.options import Result
from loopfold.data.tables.writing import opened_sheet, require_room, write_array
from loopfold.encoders.int8_graph import open_int8_graph
from loopfold.encoders.options import EncoderPrediction, EncoderScoring
from loopfold.encoders.pair_tokenizer import pair_tokenizer_of
from loopfold.encoders.pipeline import columns_of
from loopfold.encoders.tasks import any_task, labelled_task
from loopfold.encoders.tasks.columns import ColumnOverrides, Columns, open_columns
from loopfold.encoders.tasks.inference import Scorer, served
from loopfold.encoders.tasks.task import Example, Task, note_cuts
from loopfold.encoders.tasks.texts import Similarity
from loopfold.errors import LoopfoldError, require
from loopfold.models.encoder import Encoder
from loopfold.progress import progress

PAIRS = Head(task="regress", texts=2)  # the columns that an embedder is scored on


def predict_file(model: Encoder, options: EncoderPrediction) -> Result:
    out, head = options.out, model.settings.task_head(options.abstain)
    is_array = out is not None and out.suffix.lower() == ".npy"
    require(
        head is None or not is_array,
        f"{out}: .npy is for embeddings; end --out in .parquet or .csv",
    )
    if isinstance(options.file, Path):
        columns: Columns | None = open_columns(options.file, options, head, labelled=False)
    else:
        options.refuse("given texts and no file", "header", "encoding", "target")
        columns = columns_of(
            options.file, head, ColumnOverrides(text=options.text, choices=options.choices)
        )
    if columns is None:
        require(out is None, f"there are no inputs, so there is nothing to write to {out}")
        return {"rows": 0, "cut": 0, "cut_rows": [], "predictions" if head else "embeddings": []}
    tokenizer = pair_tokenizer_of(model, options.model, options.max_length, columns.task)
    task = any_task(columns, head, tokenizer)
    result: Result = {"rows": columns.file.count, "cut": 0}
    if out is None:
        for example, logits in _listing_cuts(_served(model, task, options, result), result):
            for name, value in task.answer(example, logits).items():
                result.setdefault(name.removesuffix("s") + "s", []).append(value)
        return result
    if is_array:
        served_rows = _listing_cuts(_served(model, task, options, result), result)
        write_array(
            out, (logits[0].float().cpu().numpy() for _, logits in served_rows), columns.file.count
        )
        return {"out": str(out), **result}
    require_room(out, (row.cells for row in columns.file), columns.file.count)
    with opened_sheet(out) as sheet:
        # A bar would mix with the rows.
        shown = replace(options, quiet=options.quiet or sheet.is_terminal)
        for number, (example, logits) in enumerate(_served(model, task, shown, result)):
            answer = task.answer(example, logits)
            cells = answer if sheet.keeps_vectors and head is None else task.cells(answer)
            if number == 0:
                sheet.write_header(columns.file.names, [*cells, "cut"])
            sheet.write([*example.row.cells, *cells.values(), example.cut])
    return {"out": str(out), **result}


def evaluate_encoder(model: Encoder, options: EncoderScoring) -> Result:
    options.refuse("an encoder", "field")
    head = model.settings.task_head(options.abstain)
    require(options.data, "name a labelled file in --data")
    kind = head.task if head else "embed"
    tokenizer = pair_tokenizer_of(model, options.model, options.max_length, kind)
    try:
        columns = [open_columns(path, options, head or PAIRS) for path in options.data]
    except LoopfoldError as error:
        if head:
            raise
        raise LoopfoldError(
            f"{options.model} has no head for a task, so it is scored on pairs of texts with their "
            f"similarity, unless you give it one with finetune. {error}"
        ) from None
    tasks = [
        labelled_task(one, head, tokenizer) if head else Similarity(one, PAIRS, tokenizer)
        for one in columns
    ]
    for task in tasks:  # a bad label is found before the long work
        for row in task.columns.file:
            task.gold(row)
    scorer, counts = Scorer(), {"cut": 0}
    for task in tasks:
        for example, logits in _served(model, task, options, counts):
            scorer.add(task, example, logits)
    return {"task": kind, **scorer.scores(tasks[0]), "rows": scorer.rows, **counts}


def _listing_cuts(
    rows: Iterator[tuple[Example, list[Tensor]]], result: Result
) -> Iterator[tuple[Example, list[Tensor]]]:
    """Lists the rows that were cut in `result`, by their index from 0."""
    result["cut_rows"] = []
    for index, (example, logits) in enumerate(rows):
        if example.cut:
            result["cut_rows"].append(index)
        yield example, logits


def _served(
    model: Encoder, task: Task, options: EncoderPrediction | EncoderScoring, counts: dict[str, Any]
) -> Iterator[tuple[Example, list[Tensor]]]:
    """Shows progress, and adds the rows that were cut to `counts`."""
    if options.loops == "auto":
        raise LoopfoldError("--loops auto is not for encoders; give a count")
    file, cut = task.columns.file, 0
    may_be_int8 = options.loops is None and options.device in ("auto", "cpu")
    require(may_be_int8 or not options.int8, "--int8 takes no --loops, and runs on a CPU")
    runner = open_int8_graph(options.model, options.int8 if may_be_int8 else False) or model
    with progress("predicting", options.quiet) as report:
        for done, (example, logits) in enumerate(served(runner, task, file, options.loops), 1):
            report(done / file.count, f"{done:,} rows")
            cut += example.cut
            yield example, logits
    counts["cut"] += cut
    note_cuts(cut, file.count, task.tokenizer)
