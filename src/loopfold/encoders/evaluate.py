"""`loopfold predict` and `loopfold eval` for an encoder. Both stream rows through a `Pipeline`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from loopfold.config.encoder import Head
from loopfold.config.options import Result
from loopfold.data.tables.writing import opened_sheet, require_room, write_array
from loopfold.encoders.int8_graph import open_int8_graph
from loopfold.encoders.options import EncoderPrediction, EncoderScoring
from loopfold.encoders.pipeline import Pipeline, columns_of
from loopfold.encoders.tasks import any_task, labelled_task
from loopfold.encoders.tasks.columns import ColumnOverrides, Columns, open_columns
from loopfold.encoders.tasks.inference import infer
from loopfold.encoders.tasks.task import Arrays, Example, Scorer, Task
from loopfold.encoders.tasks.texts import Similarity
from loopfold.errors import LoopfoldError, require
from loopfold.models.encoder import Encoder

PAIRS = Head(task="regress", texts=2)  # the columns that an embedder is scored on


def predict_file(model: Encoder, options: EncoderPrediction) -> Result:
    """Writes each row's answer to `out`. Without `out`, it returns a list for each new column."""
    pipeline = _pipeline(model, options)
    out, head = options.out, pipeline.head
    is_array = out is not None and out.suffix.lower() == ".npy"
    require(
        head is None or not is_array,
        f"{out}: .npy is for embeddings; end --out in .parquet or .csv",
    )
    if isinstance(options.file, Path):
        columns: Columns | None = open_columns(options.file, options, head, labelled=False)
    else:
        options.refuse("given texts and no file", "header", "encoding", "target")
        columns = columns_of(options.file, head, ColumnOverrides.of(options))
    if columns is None:
        require(out is None, f"there are no inputs, so there is nothing to write to {out}")
        return {"rows": 0, "cut": 0, "cut_rows": [], "predictions" if head else "embeddings": []}
    task, rows = any_task(columns, head, pipeline.tokenizer), columns.file.count
    if out and not is_array:
        cut = _write_sheet(pipeline, task, out, options.quiet)
        return {"out": str(out), "rows": rows, "cut": cut}

    cut_rows: list[int] = []
    outputs = _listing_cuts(pipeline.stream(task, options.quiet), cut_rows)
    if out:
        write_array(out, (logits[0] for _, logits in outputs), rows)
        return {"out": str(out), "rows": rows, "cut": len(cut_rows), "cut_rows": cut_rows}
    lists: Result = {}
    for example, logits in outputs:
        for name, value in task.decode(example, logits).items():
            lists.setdefault(name.removesuffix("s") + "s", []).append(value)
    return {"rows": rows, "cut": len(cut_rows), "cut_rows": cut_rows, **lists}


def evaluate_encoder(model: Encoder, options: EncoderScoring) -> Result:
    """Scores an encoder on labelled files. An embedder is scored on pairs with a similarity."""
    options.refuse("an encoder", "field")
    require(options.data, "name a labelled file in --data")
    pipeline = _pipeline(model, options)
    head = pipeline.head
    try:
        files = [open_columns(path, options, head or PAIRS) for path in options.data]
    except LoopfoldError as error:
        if head:
            raise
        raise LoopfoldError(
            f"{options.model} has no head for a task, so it is scored on pairs of texts with their "
            f"similarity, unless you give it one with finetune. {error}"
        ) from None
    build = labelled_task if head else Similarity
    tasks = [build(columns, head, pipeline.tokenizer) for columns in files]
    for task in tasks:  # a bad label is found before the long work
        task.check_labels()
    scorer, cut = Scorer(), 0
    for task in tasks:
        for example, logits in pipeline.stream(task, options.quiet):
            scorer.add(task, example, logits)
            cut += example.cut
    return {"task": pipeline.task, **scorer.scores(tasks[0]), "rows": scorer.rows, "cut": cut}


def _pipeline(model: Encoder, options: EncoderPrediction | EncoderScoring) -> Pipeline:
    if options.loops == "auto":
        raise LoopfoldError("--loops auto is not for encoders; give a count")
    may_be_int8 = options.loops is None and options.device in ("auto", "cpu")
    require(may_be_int8 or not options.int8, "--int8 takes no --loops, and runs on a CPU")
    graph = open_int8_graph(options.model, may_be_int8 and options.int8)
    run = partial(infer, graph or model, loops=options.loops)
    return Pipeline(
        run, model.config, model.tokenizer_json, options.model, options.max_length, options.abstain
    )


def _write_sheet(pipeline: Pipeline, task: Task, out: Path, quiet: bool) -> int:
    """Writes each row with its answer, and returns how many rows were truncated."""
    file, cut = task.columns.file, 0
    require_room(out, (row.cells for row in file), file.count)
    with opened_sheet(out) as sheet:
        outputs = pipeline.stream(task, quiet or sheet.is_terminal)  # a bar would mix with the rows
        for number, (example, logits) in enumerate(outputs):
            answer = task.decode(example, logits)
            cells = answer if sheet.keeps_vectors and not pipeline.head else task.cells(answer)
            if number == 0:
                sheet.write_header(file.names, [*cells, "cut"])
            sheet.write([*example.row.cells, *cells.values(), example.cut])
            cut += example.cut
    return cut


def _listing_cuts(
    outputs: Iterator[tuple[Example, Arrays]], cut_rows: list[int]
) -> Iterator[tuple[Example, Arrays]]:
    """Passes the outputs on, and appends the index of each truncated row to `cut_rows`."""
    for index, (example, logits) in enumerate(outputs):
        if example.cut:
            cut_rows.append(index)
        yield example, logits
