"""Agreement and scores on held-out rows, with 95% bootstrap intervals."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from loopfold.data.files.rows import Row
from loopfold.encoders.shrink.agreement import Agreement, ratio
from loopfold.encoders.tasks.running import served
from loopfold.encoders.tasks.task import LabelledTask
from loopfold.models.encoder import Encoder
from loopfold.progress import ReportProgress

RESAMPLES = 400
_MAIN_SCORES = {"regress": ["pearson"], "tag": ["f1", "accuracy"], "answer": ["f1"]}


def judge(
    student: Encoder,
    teacher: Encoder,
    agreement: Agreement,
    rows: Sequence[Row],
    report: ReportProgress,
) -> dict[str, Any]:
    """`drop` is in points: of the task's main score if there are labels, and else of agreement."""
    task, tallies = agreement.task, []
    labelled = task if isinstance(task, LabelledTask) and task.columns.label is not None else None
    both = zip(served(student, task, rows), served(teacher, task, rows), strict=True)
    for done, ((example, ours), (_, theirs)) in enumerate(both, 1):
        tallies.append([*agreement.tally(example, ours, theirs)])
        if labelled:
            for logits in ours, theirs:
                tallies[-1] += labelled.tally(example, labelled.answer(example, logits))
        report(done / len(rows), "")
    table = np.array(tallies, float)  # [rows, tallies]: the agreement's two, student's, teacher's

    def agreed(some: np.ndarray) -> float:
        return float(ratio(*some[:, :2].sum(0)))

    result = {"rows": len(rows), "agreement_is": agreement.name}
    result |= _with_interval("agreement", agreed, table)
    if labelled is None:
        return result | {"drop": 100 * (1 - agreed(table))}

    def scores(some: np.ndarray, side: int) -> dict[str, float]:
        return labelled.scores(np.split(some[:, 2:], 2, axis=1)[side].T)

    wanted = _MAIN_SCORES.get(task.columns.task, ["accuracy"])
    name = next(name for name in wanted if name in scores(table, 0))
    result |= {f"original_{name}": scores(table, 1)[name]}
    result |= _with_interval(name, lambda some: scores(some, 0)[name], table)
    return result | _with_interval(
        "drop", lambda some: 100 * (scores(some, 1)[name] - scores(some, 0)[name]), table
    )


def _with_interval(
    name: str, measure: Callable[[np.ndarray], float], table: np.ndarray
) -> dict[str, Any]:
    interval = stats.bootstrap(
        [np.arange(len(table))],
        lambda rows: measure(table[rows.astype(int)]),
        n_resamples=RESAMPLES,
        batch=1,
        method="percentile",
        random_state=np.random.default_rng(0),  # the same rows for every measure
    ).confidence_interval
    return {name: measure(table), f"{name}_interval": list(map(float, interval))}
