"""`loopfold eval --tasks`"""

import logging
from pathlib import Path

from loopfold.config.options import Result
from loopfold.errors import require, require_extra
from loopfold.language.options import LanguageScoring
from loopfold.language.zero_shot.local import TASKS
from loopfold.models.language import LanguageModel
from loopfold.report.text import table

log = logging.getLogger(__name__)

_SPELLINGS = {"lambada_openai": "lambada", "arc-easy": "arc_easy"}


def evaluate_on_tasks(model: LanguageModel, options: LanguageScoring) -> Result:
    require(
        len(options.data) <= 1 and all(path.is_dir() for path in options.data),
        "with --tasks, --data is one folder that has a folder for each task",
    )
    folder = options.data[0] if options.data else None
    require_extra("lm-eval", "--tasks", "lm_eval")
    from loopfold.language.zero_shot.harness import HarnessLM, load_tasks, score_tasks

    adapter = HarnessLM(model, options.loops, options.threshold, options.quiet)
    results = {}
    for name, tasks in load_tasks(_names(options.tasks, folder), folder, options.encoding).items():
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
