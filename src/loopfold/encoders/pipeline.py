"""`loopfold.pipeline`, and the one path from an encoder's input rows to its answers.

This module imports torch only to run a float32 model.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from loopfold.config.encoder import Head
from loopfold.config.model import ModelConfig
from loopfold.config.options import LoadedModel, ModelSource, PathLike
from loopfold.config.records import Count, convert
from loopfold.data.tables.cells import as_text
from loopfold.data.tables.rows import RowFile
from loopfold.encoders.int8_graph import open_int8_graph
from loopfold.encoders.pair_tokenizer import tokenizer_for
from loopfold.encoders.tasks import any_task
from loopfold.encoders.tasks.columns import (
    ColumnOverrides,
    Columns,
    TaskName,
    find_columns,
    task_name,
)
from loopfold.encoders.tasks.task import (
    Answer,
    Arrays,
    Example,
    Run,
    Task,
    as_array,
    note_cuts,
    with_logits,
)
from loopfold.errors import require
from loopfold.models.stored import CONFIG, TOKENIZER, require_files, stored_config, stored_tokenizer
from loopfold.progress import progress

SOURCE = "the inputs"  # what messages call them
_NAMES = {"answer": ["question", "context"], "choose": ["prompt", "choices"]}
_FORMS = {
    "answer": "a question and its context",
    "choose": "a prompt and a list of choices",
    "tag": "a text or a list of words",
}


class Pipeline:
    """An encoder with its tokenizer, ready to answer. Make one with `loopfold.pipeline`.

    `task` is "classify", "regress", "tag", "answer", "choose" or "embed", and `labels` holds the
    model's classes or tags. A call changes nothing in a pipeline, so threads may share one.
    """

    def __init__(
        self,
        run: Run[Any],
        config: ModelConfig,
        tokenizer_json: str | None,
        source: ModelSource,
        max_length: int | None,
        abstain: bool | None,
    ) -> None:
        assert config.encoder
        self._run, self.head = run, config.encoder.task_head(abstain)
        self.task, self.labels = task_name(self.head), self.head.labels if self.head else ()
        self.tokenizer = tokenizer_for(config, tokenizer_json, source, max_length, self.task)

    def predict(
        self, inputs: Any, *, text: str | Sequence[str] = (), choices: str | Sequence[str] = ()
    ) -> list[Answer]:
        """Returns a list with one dict for each input. Calling the pipeline does the same.

        Args:
            inputs: One input, a list of them, a list of dicts, or a data frame. An input is a text
                or a pair of texts. It is (question, context) to answer, and (prompt, choices) to
                choose. To tag, it may also be a list of words.
            text: The column of the text, or the two of a pair. It is inferred unless given.
            choices: A column of lists of choices, or a column for each choice.

        Returns:
            Each dict has an "embedding" or a "prediction", and "cut", which says whether the text
            was truncated. By task, it also has "confidence", "probabilities", "words", "entities",
            "choice", or the answer's "text" with its "start" and "end" in the context.
        """
        named = {"text": text, "choices": choices}
        overrides = ColumnOverrides(**{k: convert(tuple[str, ...], v, k) for k, v in named.items()})
        if (columns := columns_of(inputs, self.head, overrides)) is None:
            return []
        task = any_task(columns, self.head, self.tokenizer)
        return [
            task.decode_in_full(example, logits) | {"cut": example.cut}
            for example, logits in self.stream(task)
        ]

    __call__ = predict

    def stream(self, task: Task, quiet: bool = True) -> Iterator[tuple[Example, Arrays]]:
        """Yields each row of the task's file with its logits, and then warns of truncated rows."""
        file, cut = task.columns.file, 0
        with progress("predicting", quiet) as report:
            for done, (example, logits) in enumerate(with_logits(self._run, task, file), 1):
                report(done / file.count, f"{done:,} rows")
                cut += example.cut
                yield example, list(map(as_array, logits))
        note_cuts(cut, file.count, self.tokenizer)


def pipeline(
    model: PathLike | LoadedModel,
    *,
    int8: bool | None = None,
    device: str = "auto",
    max_length: int | None = None,
    abstain: bool | None = None,
    threads: int | None = None,
) -> Pipeline:
    """Loads an encoder once, and returns a `Pipeline` to call on texts.

    Args:
        model: A model's folder, its name on the hub, or a loaded encoder.
        int8: Whether to run the graph that `shrink --int8` wrote, which needs no torch. By
            default it runs if the folder has one.
        device: A torch device for the float32 model, such as "cpu" or "cuda", or "auto".
        max_length: The most tokens in a sequence. By default it is the model's own.
        abstain: Whether a question may go unanswered. By default it is as in training.
        threads: The number of threads for an int8 graph.
    """
    source, threads = (
        convert(ModelSource, model, "model"),
        convert(Count | None, threads, "threads"),
    )
    max_length = convert(Count | None, max_length, "max_length")
    may_be_int8 = device in ("auto", "cpu")
    require(may_be_int8 or not int8, f"int8 runs on a CPU, and not on {device}")
    graph = open_int8_graph(source, may_be_int8 and int8, threads)
    if graph and (folder := source.path):
        require_files(folder, CONFIG, TOKENIZER)
        (kind, config), tokenizer_json = stored_config(folder), stored_tokenizer(folder)
        require(kind == "encoder", f"{folder} holds no encoder")
        return Pipeline(graph.run_examples, config, tokenizer_json, source, max_length, abstain)

    from loopfold.encoders.tasks.inference import infer
    from loopfold.interop.load import open_model
    from loopfold.models.encoder import Encoder

    require(threads is None, "threads is for int8; for float32, call torch.set_num_threads")
    encoder = open_model(source, Encoder, device)
    run = partial(infer, encoder)
    return Pipeline(run, encoder.config, encoder.tokenizer_json, source, max_length, abstain)


def columns_of(inputs: Any, head: Head | None, overrides: ColumnOverrides) -> Columns | None:
    """Returns inputs from Python as the rows and columns of a file, or None if there are none."""
    task = task_name(head)
    pandas = sys.modules.get("pandas")  # a data frame's owner has imported it
    if pandas and isinstance(inputs, pandas.DataFrame):
        return _of_table(inputs.columns, inputs.to_numpy(object).tolist(), head, overrides)
    takes_one = task in ("tag", "embed") or (head and head.texts == 1)
    is_pair = isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[0], str)
    if isinstance(inputs, str | Mapping) or (is_pair and not takes_one):
        inputs = [inputs]
    require(
        isinstance(inputs, Iterable) and not isinstance(inputs, bytes | set | frozenset),
        f"give a text, a pair, a list of them or a data frame, not {inputs!r:.40}",
    )
    items = [item.tolist() if hasattr(item, "tolist") else item for item in inputs]
    if items and all(isinstance(item, Mapping) for item in items):
        names = list(dict.fromkeys(name for item in items for name in item))
        return _of_table(names, [[item.get(n) for n in names] for item in items], head, overrides)
    require(
        not (overrides.text or overrides.choices),
        "columns are named only for a data frame or dicts",
    )
    if not items:
        return None
    count = _count_parts(task, head, items[0])
    rows = [_cells(item, number, task, count) for number, item in enumerate(items)]
    is_split = task == "tag" and isinstance(rows[0][0], list)
    names = _NAMES.get(task, ["words"] if is_split else ["text", "text_pair"][:count])
    file = RowFile.of(SOURCE, names, rows)
    texts, choices = ([0], [1]) if task == "choose" else (list(range(count)), [])
    return Columns(file, task, texts, choices, None)


def _count_parts(task: TaskName, head: Head | None, first: object) -> int:
    """Returns how many parts each input has. If the head does not say, the first input does."""
    if task in _NAMES:
        return 2
    if head is None or task == "tag":
        return 1
    return head.texts or (2 if isinstance(first, list | tuple) else 1)


def _cells(item: Any, number: int, task: TaskName, count: int) -> list[Any]:
    """Returns one input as a row's cells, and refuses an input of another form."""
    parts = [item] if count == 1 else item
    fits = isinstance(parts, list | tuple) and len(parts) == count
    texts = parts if fits else []
    if fits and (task == "choose" or (task == "tag" and not isinstance(item, str))):
        fits = isinstance(parts[-1], list | tuple)
        texts = [*parts[:-1], *parts[-1]] if fits else []
    form = _FORMS.get(task, "a text" if count == 1 else "a pair of texts")
    require(
        fits and all(isinstance(text, str) for text in texts),
        f"{SOURCE}, index {number}: {item!r:.40} is not {form}",
    )
    return list(map(_cell, parts))


def _cell(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_cell, value))
    if isinstance(value, Mapping):
        return {key: _cell(part) for key, part in value.items()}
    return "" if type(value).__name__ in ("NAType", "NaTType") else as_text(value)


def _of_table(
    names: Iterable[object], rows: list[list[Any]], head: Head | None, overrides: ColumnOverrides
) -> Columns | None:
    """Finds the columns of named rows, and refuses a text that was given as anything else."""
    if not rows:
        return None
    file = RowFile.of(SOURCE, list(map(str, names)), [list(map(_cell, row)) for row in rows])
    columns = find_columns(file, overrides, head, labelled=False)
    for given, row in zip(rows, file, strict=True):
        for at in columns.texts:
            require(
                isinstance(given[at], str) or isinstance(row.cells[at], list),
                f"{file.place(row, at)}: {given[at]!r:.40} is not a text",
            )
    return columns
