"""Tasks with one output for a text or a pair: a class, a number or an embedding."""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from statistics import median_high
from typing import Any

import numpy as np
from torch import Tensor

from loopfold.data.files.numbers import (
    GAPS,
    decimal_mark,
    is_doubtful,
    looks_numeric,
    may_group_by_points,
    number,
    telling_mark,
)
from loopfold.data.files.rows import Row
from loopfold.encoders.tasks.cells import label_key, label_names, whole_number
from loopfold.encoders.tasks.task import Answer, Example, LabelledTask, Task
from loopfold.errors import require

log = logging.getLogger(__name__)

_ERROR = re.compile(r"nan|#n/a|#[a-z/0]+[!?]")  # missing values of pandas and spreadsheets
_UNLABELLED = ("unlabeled", "unlabelled", "unknown", "unsup", "missing", "todo", "tbd")


class _OfTexts(Task):
    def examples(self, rows: Sequence[Row]) -> list[Example]:
        texts = zip(*(self.tokens(rows, column) for column in self.columns.texts), strict=True)
        fitted = (self.tokenizer.fit(*ids) for ids in texts)
        return [Example(row, [piece], cut) for row, (piece, cut) in zip(rows, fitted, strict=True)]


class Embed(_OfTexts):
    def answer(self, example: Example, logits: Sequence[Tensor]) -> Answer:
        return {"embedding": logits[0].tolist()}

    def cells(self, answer: Answer) -> Answer:
        return {f"embedding_{index}": value for index, value in enumerate(answer["embedding"])}


class Classify(_OfTexts, LabelledTask):
    def learn_head(self) -> dict[str, Any]:
        file = self.columns.file
        given = [(row.place, self.single_label(row)) for row in file]
        labels = label_names(label for _, label in given)
        require(len(labels) > 1, f"{file.path} has only the label {labels[0]!r}; two are needed")
        require(
            file.count < 20 or len(labels) <= 0.9 * file.count,
            f"{file.path}: nearly every row has a label of its own; name the right one in --target",
        )
        counts = Counter(label_key(label) for _, label in given)
        numbers = sum(count for key, count in counts.items() if looks_numeric(key))
        for place, label in given:
            key = label_key(label)
            require(
                not (_ERROR.fullmatch(key) or (2 * numbers > file.count and key in GAPS)),
                f"{file.path}, {place}: {label!r} is no label; fill it in, or remove the row",
            )
        if gaps := [(place, label) for place, label in given if label_key(label) in GAPS]:
            log.warning(
                "%s, %s: %r is taken for a class, not a missing value.", file.path, *gaps[0]
            )
        if strays := _stray_labels(counts):
            place = next(place for place, label in given if label_key(label) in strays)
            listed = ", ".join(f"{key!r:.40} ({counts[key]:,})" for key in strays[:10])
            log.warning(
                "%s, %s: these labels become classes, but may be slips or mark unlabelled rows: "
                "%s. If so, mend or remove their rows.",
                file.path, place, listed,
            )  # fmt: skip
        return {"labels": labels, "texts": len(self.columns.texts)}

    def gold(self, row: Row) -> int:
        return self.label_index(row, self.single_label(row))

    def answer(self, example: Example, logits: Sequence[Tensor]) -> Answer:
        chance, index = logits[0].float().softmax(0).max(0)
        return {"prediction": self.head.labels[int(index)], "confidence": float(chance)}

    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        return self.gold(example.row), self.label_index(example.row, answer["prediction"])

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        from sklearn import metrics  # slow to import, and not needed to predict

        gold, predicted = tallies.astype(int)
        average = "binary" if len(self.head.labels) == 2 else "macro"
        with warnings.catch_warnings(action="ignore"):  # about classes that a sample lacks
            return {
                "accuracy": float((gold == predicted).mean()),
                "f1": float(metrics.f1_score(gold, predicted, average=average)),
                "matthews": float(metrics.matthews_corrcoef(gold, predicted)),
            }


def _stray_labels(counts: Counter[str]) -> list[str]:
    """Those that are far rarer than the others, or that are usual marks of a missing label."""
    usual, numbers = median_high(counts.values()), {whole_number(key) for key in counts}

    def is_stray(key: str) -> bool:
        if counts[key] == 1 or 10 * counts[key] < usual or key in _UNLABELLED:
            return True
        value = whole_number(key)
        if value == -1:  # a class of its own in -1 and 1, or in a scale from -2 to 2
            return len(counts) > 2 and -2 not in numbers
        if value in (-100, -99, -9, 99, 999, -999):
            return not numbers & {value - 1, value + 1}
        return False

    return list(filter(is_stray, counts))


class Regress(_OfTexts, LabelledTask):
    @cached_property
    def _mark(self) -> str:
        file = self.columns.file
        labels, where = list(map(self.single_label, file)), f"{file.path}, in its labels"
        mark = decimal_mark(labels, where)
        require(
            telling_mark(labels)
            or not (may_group_by_points(labels) and any(map(is_doubtful, labels))),
            f"{where}: points, as in 1.234, may mark decimals or thousands; write 1234 or 1.2340",
        )
        return mark

    def learn_head(self) -> dict[str, Any]:
        values = np.array([self.gold(row) for row in self.columns.file])
        spread = {"mean": values.mean(), "deviation": values.std() if values.std() > 1e-20 else 1}
        return spread | {"texts": len(self.columns.texts)}

    def gold(self, row: Row) -> float:
        value = number(label := self.single_label(row), self._mark)
        if value is None or abs(value) > 1e30:
            raise self.bad_label(row, f"{label!r:.40} is not a number; mend it, or remove the row")
        return value

    def losses(self, scores: Tensor, gold: Tensor) -> Tensor:
        return ((scores[:, 0] - gold) / self.head.deviation).square()

    def answer(self, example: Example, logits: Sequence[Tensor]) -> Answer:
        score, activation = logits[0][0], self.head.score_activation
        return {"prediction": float(getattr(score, activation)() if activation else score)}

    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        return self.gold(example.row), answer["prediction"]

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        from scipy import stats  # slow to import, and not needed to predict

        varies = bool(np.ptp(tallies, axis=1).all())  # a constant correlates with nothing
        return {
            "pearson": float(np.corrcoef(tallies)[0, 1]) if varies else 0.0,
            "spearman": float(stats.spearmanr(*tallies).statistic) if varies else 0.0,
            "rmse": float(np.sqrt(np.mean((tallies[0] - tallies[1]) ** 2))),
        }
