"""`loopfold eval --tasks` runs the harness's tasks, on their own data or on a local folder's."""

import logging
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import lm_eval.tasks
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from loopfold.config.options import Result
from loopfold.data.sources import open_text
from loopfold.data.tables.rows import RowFile
from loopfold.errors import LoopfoldError, first_line, require, suggest
from loopfold.language.options import LanguageScoring
from loopfold.language.zero_shot.harness import HarnessLM
from loopfold.models.language import LanguageModel
from loopfold.report.text import table

log = logging.getLogger(__name__)


_SPELLINGS = {"lambada_openai": "lambada", "arc-easy": "arc_easy"}
THEIRS, OURS = Path(lm_eval.tasks.__file__).parent, Path(__file__).parent / "task_files"
_NAMES = {"lambada": "lambada_openai"}
_FOLDERS = [OURS, *(THEIRS / name for name in ("lambada", "blimp", "hellaswag", "piqa", "arc"))]
GAP = "XXXXX"  # in a question of CBT
_DATA_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|csv|tsv|xlsx?|ods)(\.(gz|zst))?$", re.IGNORECASE)
CBT_PARTS = ("cn", "ne", "v", "p")

Item = dict[str, Any]


class Scores(NamedTuple):
    items: int
    metrics: dict[str, float]  # with subtasks: the harness's aggregate, or else their mean


def evaluate_on_tasks(model: LanguageModel, options: LanguageScoring) -> Result:
    """Scores the model on each task, and averages their accuracies."""
    require(
        len(options.data) <= 1 and all(path.is_dir() for path in options.data),
        "with --tasks, --data is one folder that has a folder for each task",
    )
    folder = options.data[0] if options.data else None
    adapter = HarnessLM(model, options.loops, options.threshold, options.quiet)
    results = {}
    with ExitStack() as stack:
        if options.quiet and datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        loaded = load_tasks(_names(options.tasks, folder), folder, options.encoding)
        for name, tasks in loaded.items():
            log.info("Scoring %s.", name)
            items, metrics = score_tasks(adapter, tasks, options.limit)
            results[name] = {"items": items, **metrics}
    columns = list(dict.fromkeys(key for scores in results.values() for key in scores))
    rows = [[name, *map(scores.get, columns)] for name, scores in results.items()]
    accuracies = [scores["acc"] for scores in results.values() if "acc" in scores]
    return {
        "table": table([["task", *columns], *rows]),
        "tasks": results,
        "accuracy": sum(accuracies) / len(accuracies) if accuracies else None,
    }


def _names(given: tuple[str, ...], folder: Path | None) -> list[str]:
    names: list[str] = []
    for name in filter(None, ",".join(given).replace(" ", "").split(",")):
        usual = _SPELLINGS.get(name.lower(), name.lower())
        if usual == "all":
            names += _present(folder) if folder else TASKS
        else:
            names.append(usual if usual in TASKS else name)
    require(names, f"no task is given; choose from all, {', '.join(TASKS)}")
    return list(dict.fromkeys(names))


def _present(folder: Path) -> list[str]:
    found = [name for name in TASKS if (folder / name).is_dir()]
    require(found, f"{folder} has none of the folders {', '.join(TASKS)}")
    if absent := [name for name in TASKS if name not in found]:
        log.warning("%s has no %s, which is left out.", folder, " or ".join(absent))
    return found


def load_tasks(
    names: Sequence[str], folder: Path | None, encoding: str | None = None
) -> dict[str, dict[str, Any]]:
    """Returns for each name the harness's `tasks` and `groups` that it stands for."""
    others = [name for name in names if name not in TASKS]
    if folder and others:
        name = others[0]
        raise LoopfoldError(f"unknown task {name!r} for a local folder; {suggest(name, TASKS)}")
    items = {name: read_task(folder, name, encoding) for name in names} if folder else {}
    with _hushed():
        # Listing all its thousands of tasks takes many seconds.
        paths: Any = [OURS] if others else _FOLDERS
        manager = TaskManager(include_path=paths, include_defaults=bool(others))
        for name in others:
            require(
                name in manager.all_tasks,
                f"unknown task {name!r}; {suggest(name, TASKS)}, or give a task of the harness",
            )
        return {name: _load(manager, name, items.get(name)) for name in names}


def _load(manager: TaskManager, name: str, parts: dict[str, list[Item]] | None) -> dict[str, Any]:
    own = _NAMES.get(name, name)
    if parts is None:
        wanted = [task for task in manager.all_subtasks if task.startswith("cbt_")]
        try:
            return manager.load(wanted if name == "cbt" else [own])
        except Exception as error:  # from the hub, the network or the task's own code
            problem = f"cannot load {name} ({first_line(error)})"
            remedy = "; check the network, or give a local folder in --data"
            raise LoopfoldError(problem + remedy if name in TASKS else problem) from None
    members = []
    for part, items in parts.items():
        task = f"{own}_{part}" if part else own
        require(task in manager.all_subtasks, f"{name} has no part called {part!r:.60}")
        members.append({"task": task, **_from_items(items)})
    return manager.load([{"group": f"local_{name}", "task": members}])


def _from_items(items: list[Item]) -> dict[str, Any]:
    """Returns what to change in a task's config so that it scores these items."""
    changes: Any = {"training_split": None, "validation_split": None, "test_split": "test"}
    changes["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(items)}
    return changes | ({"process_docs": None} if "query" in items[0] else {})


def score_tasks(model: LM, loaded: Any, limit: int | None) -> Scores:
    """Scores any model of the harness on the first `limit` items of each loaded task."""
    with _hushed():
        done: Any = evaluate(model, loaded, limit, bootstrap_iters=0, log_samples=False)
    tasks, inner = loaded["tasks"], {one for own in loaded["group_map"].values() for one in own}
    summed = [
        name
        for name, group in loaded["groups"].items()
        if name not in inner and group.aggregate_metric_list
    ]
    values: dict[str, list[float]] = {}
    for task in summed or tasks:
        for key, value in done["results"][task].items():
            if "," in key and "_stderr" not in key and isinstance(value, int | float):
                values.setdefault(key.removesuffix(",none"), []).append(value)
    items = sum(done["n-samples"][task]["effective"] for task in tasks)
    return Scores(items, {name: statistics.fmean(found) for name, found in values.items()})


@contextmanager
def _hushed() -> Iterator[None]:
    """Silences the harness's advice about its own command, and its bar for every subtask."""
    log, bars = logging.getLogger("lm_eval"), lm_eval.api.task.tqdm
    level = log.level
    log.setLevel(logging.ERROR)
    lm_eval.api.task.tqdm = lambda items, **_: items
    try:
        yield
    finally:
        log.setLevel(level)
        lm_eval.api.task.tqdm = bars


def read_task(folder: Path, task: str, encoding: str | None = None) -> dict[str, list[Item]]:
    """Reads a task's items by part: a paradigm of BLiMP, a word class of CBT, or else ""."""
    read, parts = TASKS[task][0], defaultdict(list)
    for path in _files(folder / task, task):
        file, words = RowFile(path, encoding=encoding), _words(path, folder / task)
        names, labels = [name.lower() for name in file.names], _labels(path, file.count, encoding)
        part = next((part for part in CBT_PARTS if part in words), "cn") if task == "cbt" else ""
        for number, row in enumerate(file):
            cells = dict(zip(names, row.cells, strict=True))
            if labels:
                cells["label"] = labels[number]
            item = read(_ItemFields(cells, f"{path}, {row.place}"))
            parts[item.pop("part", part)].append(item)
    return parts


def _words(path: Path, folder: Path) -> set[str]:
    return set(re.findall("[a-z]+", str(path.relative_to(folder)).lower()))


def _files(folder: Path, task: str) -> list[Path]:
    found = sorted(path for path in folder.rglob("[!.~]*") if _DATA_NAME.search(path.name))
    require(found, f"{folder} has no files of {task}; put them there, or leave it out of --tasks")
    split = TASKS[task][1]
    named = [path for path in found if not split or split & _words(path, folder)]
    require(
        named or len(found) == 1,
        f"{folder} has several files; put {' or '.join(sorted(split))} in the names to score",
    )
    return named or found


def _labels(path: Path, rows: int, encoding: str | None) -> list[str]:
    """Reads the labels that are published in a file of their own, as PIQA's are."""
    apart = path.with_name(f"{path.name.partition('.')[0]}-labels.lst")
    if not apart.is_file():
        return []
    with open_text(apart, encoding) as file:
        labels = file.read().split()
    require(len(labels) == rows, f"{apart} has {len(labels):,} labels for {rows:,} rows of {path}")
    return labels


class _ItemFields:
    """Holds one row of a task's file, and checks each field as it is asked for."""

    def __init__(self, cells: dict[str, Any], where: str) -> None:
        self.cells, self.where = cells, where

    def get(self, name: str, kind: type = str) -> Any:
        value = self.cells.get(name.lower())
        parts = value if isinstance(value, list) else ()
        require(
            value and isinstance(value, kind) and all(isinstance(part, str) for part in parts),
            f"{self.where} needs {'a list of texts' if kind is list else 'a text'} in {name!r}",
        )
        return value

    def among(self, name: str, choices: Sequence[str]) -> int:
        value = self.get(name).strip()
        if name == "label":  # pandas may have saved it as a float
            value = value.removesuffix(".0")
        require(
            value in choices, f"{self.where}: {name} is {value!r:.40}, and not one of {choices}"
        )
        return choices.index(value)

    def label(self, choices: int) -> int:
        return self.among("label", [str(number) for number in range(choices)])


def _lambada(row: _ItemFields) -> Item:
    return {"text": row.get("text")}


def _blimp(row: _ItemFields) -> Item:
    item = {name: row.get(name) for name in ("sentence_good", "sentence_bad")}
    return item | {"part": row.get("UID")}


def _cbt(row: _ItemFields) -> Item:
    options, question = row.get("options", list), row.get("question")
    require(GAP in question, f"{row.where}: the question has no {GAP} to mark its gap")
    return {
        "sentences": row.get("sentences", list),
        "question": question,
        "options": options,
        "answer": options[row.among("answer", options)],
    }


def _hellaswag(row: _ItemFields) -> Item:
    """Reads a row as published, or one that lm-eval has turned into a query and choices."""
    if "endings" in row.cells:
        item = {name: row.get(name) for name in ("activity_label", "ctx_a")}
        item |= {"ctx_b": str(row.cells.get("ctx_b", "")), "endings": row.get("endings", list)}
        return item | {"label": str(row.label(len(item["endings"])))}
    choices = row.get("choices", list)
    return {"query": row.get("query"), "choices": choices, "label": row.label(len(choices))}


def _piqa(row: _ItemFields) -> Item:
    return {name: row.get(name) for name in ("goal", "sol1", "sol2")} | {"label": row.label(2)}


def _arc(row: _ItemFields) -> Item:
    """Reads a row with lettered choices as on the hub, or with a list and the answer's index."""
    if isinstance(row.cells.get("choices"), dict):
        inner = _ItemFields(row.cells["choices"], row.where)
        choices, answer = inner.get("text", list), row.among("answerKey", inner.get("label", list))
    else:
        choices = row.get("choices", list)
        answer = row.label(len(choices))
    lettered = {"text": choices, "label": [f"choice {n}" for n in range(len(choices))]}
    return {"question": row.get("question"), "choices": lettered, "answerKey": f"choice {answer}"}


# For each task: how to read a row, and the words that mark the scored split in a file's name.
TASKS: dict[str, tuple[Callable[[_ItemFields], Item], set[str]]] = {
    "lambada": (_lambada, {"test"}),
    "blimp": (_blimp, set()),
    "cbt": (_cbt, {"test"}),
    "hellaswag": (_hellaswag, {"val", "valid", "validation", "dev"}),
    "piqa": (_piqa, {"val", "valid", "validation", "dev"}),
    "arc_easy": (_arc, {"test"}),
}
