"""`loopfold.pipeline`: an encoder that is loaded once, and called on texts.

Texts, pairs or a data frame from Python, as the rows and columns that a file would have.
"""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from loopfold.config.encoder import Head
from loopfold.config.model import ModelConfig
from loopfold.config.records import Count, convert
from loopfold.data.tables.cells import as_text
from loopfold.data.tables.rows import RowFile
from loopfold.encoders.int8_graph import open_int8_graph
from loopfold.encoders.pair_tokenizer import tokenizer_for
from loopfold.encoders.tasks import any_task
from loopfold.encoders.tasks.columns import ColumnOverrides, Columns, Job, find_columns
from loopfold.encoders.tasks.task import Answer, Example, chunks, note_cuts
from loopfold.errors import require
from loopfold.models.stored import CONFIG, TOKENIZER, require_files, stored_config, stored_tokenizer

SOURCE = "the inputs"
_NAMES = {"answer": ["question", "context"], "choose": ["prompt", "choices"]}
_FORMS = {
    "answer": "a question and its context",
    "choose": "a prompt and a list of choices",
    "tag": "a text or a list of words",
}


def columns_of(inputs: Any, head: Head | None, overrides: ColumnOverrides) -> Columns | None:
    """None if there are no inputs."""
    job: Job = head.task if head else "embed"  # type: ignore[assignment]
    pandas = sys.modules.get("pandas")  # a data frame's owner has imported it
    if pandas and isinstance(inputs, pandas.DataFrame):
        return _of_table(
            list(map(str, inputs.columns)), inputs.to_numpy(object).tolist(), head, overrides
        )
    takes_one = job in ("tag", "embed") or (head and head.texts == 1)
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
        return _of_table(
            list(map(str, names)), [[item.get(n) for n in names] for item in items], head, overrides
        )
    require(
        not (overrides.text or overrides.choices),
        "columns are named only for a data frame or dicts",
    )
    if not items:
        return None
    count = _count(job, head, items[0])
    rows = [_cells(item, number, job, count) for number, item in enumerate(items)]
    is_split = job == "tag" and isinstance(rows[0][0], list)
    names = _NAMES.get(job, ["words"] if is_split else ["text", "text_pair"][:count])
    file = RowFile.of(SOURCE, names, rows)
    return (
        Columns(file, job, [0], [1], None)
        if job == "choose"
        else Columns(file, job, list(range(count)), [], None)
    )


def _count(job: Job, head: Head | None, first: object) -> int:
    """Of the parts of each input. A head that does not say takes what the first has."""
    if job in _NAMES:
        return 2
    if head is None or job == "tag":
        return 1
    return head.texts or (2 if isinstance(first, list | tuple) else 1)


def _cells(item: Any, number: int, job: Job, count: int) -> list[Any]:
    parts = [item] if count == 1 else item
    fits = isinstance(parts, list | tuple) and len(parts) == count
    if fits and (job == "choose" or (job == "tag" and not isinstance(item, str))):
        fits = (
            _are_texts(parts[:-1]) and isinstance(parts[-1], list | tuple) and _are_texts(parts[-1])
        )
    elif fits:
        fits = _are_texts(parts)
    form = _FORMS.get(job, "a text" if count == 1 else "a pair of texts")
    require(fits, f"{SOURCE}, index {number}: {item!r:.40} is not {form}")
    return list(map(_cell, parts))


def _are_texts(parts: Sequence[Any]) -> bool:
    return all(isinstance(part, str) for part in parts)


def _cell(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_cell, value))
    if isinstance(value, Mapping):
        return {key: _cell(part) for key, part in value.items()}
    return "" if type(value).__name__ in ("NAType", "NaTType") else as_text(value)


def _of_table(
    names: list[str], rows: list[list[Any]], head: Head | None, overrides: ColumnOverrides
) -> Columns | None:
    if not rows:
        return None
    file = RowFile.of(SOURCE, names, [list(map(_cell, row)) for row in rows])
    columns = find_columns(file, overrides, head, labelled=False)
    for given, row in zip(rows, file, strict=True):
        for at in columns.texts:
            require(
                isinstance(given[at], str) or isinstance(row.cells[at], list),
                f"{file.place(row, at)}: {given[at]!r:.40} is not a text",
            )
    return columns


Run = Callable[[Sequence[Example]], list[list[np.ndarray]]]


def pipeline(
    model: str | os.PathLike[str],
    *,
    int8: bool | None = None,
    device: str = "auto",
    max_length: int | None = None,
    abstain: bool | None = None,
    threads: int | None = None,
) -> "Pipeline":
    """From a folder or a hub name. It runs the folder's int8 graph, if there is one."""
    folder, threads = convert(Path, model, "model"), convert(Count | None, threads, "threads")
    require(not int8 or device in ("auto", "cpu"), f"int8 runs on a CPU, and not on {device}")
    if session := open_int8_graph(folder, int8 if device in ("auto", "cpu") else False, threads):
        require_files(folder, CONFIG, TOKENIZER)
        (kind, config), tokenizer_json = stored_config(folder), stored_tokenizer(folder)
        require(kind == "encoder", f"{folder} holds no encoder")
        run: Run = session.run_examples
    else:
        require(threads is None, "threads is for int8; for float32, call torch.set_num_threads")
        config, tokenizer_json, run = _in_torch(folder, device)
    max_length = convert(Count | None, max_length, "max_length")
    return Pipeline(folder, config, tokenizer_json, run, max_length, abstain)


class Pipeline:
    """A call changes nothing in it, so threads may share one."""

    def __init__(
        self,
        folder: Path,
        config: ModelConfig,
        tokenizer_json: str | None,
        run: Run,
        max_length: int | None,
        abstain: bool | None,
    ) -> None:
        assert config.encoder
        self._head, self._run = config.encoder.task_head(abstain), run
        self.task = self._head.task if self._head else "embed"
        self.labels = self._head.labels if self._head else ()
        self._tokenizer = tokenizer_for(config, tokenizer_json, folder, max_length, self.task)

    def __call__(
        self, inputs: Any, *, text: str | Sequence[str] = (), choices: str | Sequence[str] = ()
    ) -> list[Answer]:
        """One result for each input. `text` and `choices` name the columns of a data frame."""
        named = {"text": text, "choices": choices}
        overrides = ColumnOverrides(**{k: convert(tuple[str, ...], v, k) for k, v in named.items()})
        if (columns := columns_of(inputs, self._head, overrides)) is None:
            return []
        task, answers, cut = any_task(columns, self._head, self._tokenizer), [], 0
        for examples in chunks(task, columns.file):
            for example, logits in zip(examples, self._run(examples), strict=True):
                require(
                    np.isfinite(logits[0]).all(),
                    f"the model's output for {example.row.place} is not finite",
                )
                answers.append(task.in_full(example, logits) | {"cut": example.cut})
                cut += example.cut
        note_cuts(cut, len(answers), self._tokenizer)
        return answers


def _in_torch(folder: Path, device: str) -> tuple[ModelConfig, str | None, Run]:
    import torch

    from loopfold.encoders.tasks.inference import run_examples
    from loopfold.interop.load import open_model
    from loopfold.models.encoder import Encoder

    model = open_model(folder, Encoder, device)

    @torch.no_grad()
    def run(examples: Sequence[Example]) -> list[list[np.ndarray]]:
        found = run_examples(model, examples, None)
        return [[logits.float().cpu().numpy() for logits in own] for own in found]

    return model.config, model.tokenizer_json, run
