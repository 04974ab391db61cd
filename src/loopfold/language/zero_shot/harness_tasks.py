"""lm-evaluation-harness's tasks and metrics, on its own data or on that of a local folder."""

import logging
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import lm_eval.tasks
from lm_eval.evaluator import evaluate

from loopfold.errors import LoopfoldError, first_line, require, suggest
from loopfold.language.zero_shot.local import TASKS, Item, read_task

THEIRS, OURS = Path(lm_eval.tasks.__file__).parent, Path(__file__).parent / "task_files"
_NAMES = {"lambada": "lambada_openai"}
_FOLDERS = [OURS, *(THEIRS / name for name in ("lambada", "blimp", "hellaswag", "piqa", "arc"))]


class Scores(NamedTuple):
    items: int
    metrics: dict[str, float]  # with subtasks: the harness's aggregate, or else their mean


def load_tasks(
    names: Sequence[str], folder: Path | None, encoding: str | None = None
) -> dict[str, dict[str, Any]]:
    """For each name, the harness's `tasks` and `groups` that it stands for."""
    others = [name for name in names if name not in TASKS]
    if folder and others:
        name = others[0]
        raise LoopfoldError(f"unknown task {name!r} for a local folder; {suggest(name, TASKS)}")
    items = {name: read_task(folder, name, encoding) for name in names} if folder else {}
    with _hushed():
        # Listing all its thousands of tasks takes many seconds.
        paths: Any = [OURS] if others else _FOLDERS
        manager = lm_eval.tasks.TaskManager(include_path=paths, include_defaults=bool(others))
        for name in others:
            require(
                name in manager.all_tasks,
                f"unknown task {name!r}; {suggest(name, TASKS)}, or give a task of the harness",
            )
        return {name: _load(manager, name, items.get(name)) for name in names}


def _load(manager: Any, name: str, parts: dict[str, list[Item]] | None) -> dict[str, Any]:
    own = _NAMES.get(name, name)
    if parts is None:
        wanted = [task for task in manager.all_subtasks if task.startswith("cbt_")]
        try:
            return manager.load(wanted if name == "cbt" else [own])
        except Exception as error:  # from the hub, the network or the task's own code
            remedy = (
                "; check the network, or give a local folder in --data" if name in TASKS else ""
            )
            raise LoopfoldError(f"cannot load {name} ({first_line(error)}){remedy}") from None
    members = []
    for part, items in parts.items():
        task = f"{own}_{part}" if part else own
        require(task in manager.all_subtasks, f"{name} has no part called {part!r:.60}")
        members.append({"task": task, **_from_items(items)})
    return manager.load([{"group": f"local_{name}", "task": members}])


def _from_items(items: list[Item]) -> dict[str, Any]:
    """What to change in a task's config so that it scores these."""
    changes: Any = {"training_split": None, "validation_split": None, "test_split": "test"}
    changes["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(items)}
    return changes | ({"process_docs": None} if "query" in items[0] else {})


def score_tasks(model: Any, loaded: Any, limit: int | None) -> Scores:
    """`model` is any of the harness's. It scores the first `limit` items of each task."""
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
