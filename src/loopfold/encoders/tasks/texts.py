"""Tasks with one output for a text or a pair: a class, a number or an embedding.

Multiple choice: the prompt is paired with each choice, and the pairs compete in one softmax.
"""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from statistics import median_high
from typing import Any

import numpy as np

from loopfold.data.tables.cells import (
    GAPS,
    decimal_mark,
    is_doubtful,
    is_gap_among_texts,
    looks_numeric,
    may_group_by_points,
    number,
    telling_mark,
)
from loopfold.data.tables.rows import Row
from loopfold.encoders.tasks.labelling import label_key, label_names, structured, tidy, whole_number
from loopfold.encoders.tasks.task import (
    Answer,
    Arrays,
    Example,
    LabelledTask,
    Task,
    joined,
    sigmoid,
    softmax,
)
from loopfold.errors import require

log = logging.getLogger(__name__)


_ERROR = re.compile(r"#[a-z/0]+[!?]")  # of a spreadsheet


class OfTexts(Task):
    def examples(self, rows: Sequence[Row]) -> list[Example]:
        texts = zip(*(self.tokens(rows, column) for column in self.columns.texts), strict=True)
        fitted = (self.tokenizer.fit(*ids) for ids in texts)
        return [Example(row, [piece], cut) for row, (piece, cut) in zip(rows, fitted, strict=True)]


class Embed(OfTexts):
    def read(self, example: Example, logits: Arrays) -> Answer:
        return {"embedding": logits[0].tolist()}

    def cells(self, answer: Answer) -> Answer:
        return {f"embedding_{index}": value for index, value in enumerate(answer["embedding"])}


class EmbedEach(Embed):
    """Each text of a pair is embedded by itself."""

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        tokenizer = self.tokenizer
        sides = [
            tokenizer.leading_ids([tokenizer.prefix + self.text(row, column) for row in rows])
            for column in self.columns.texts
        ]
        fitted = (zip(*map(tokenizer.fit, pair), strict=True) for pair in zip(*sides, strict=True))
        return [
            Example(row, list(pieces), any(cuts))
            for row, (pieces, cuts) in zip(rows, fitted, strict=True)
        ]


class Classify(OfTexts, LabelledTask):
    def learn_head(self) -> dict[str, Any]:
        file = self.columns.file
        cells = [(row, structured(row.cells[self.columns.label or 0])) for row in file]
        if any(isinstance(cell, list) for _, cell in cells):
            names = self.columns.label_names or label_names(
                str(label) for _, cell in cells for label in cell
            )
            require(len(names) > 1, f"{file.path} has fewer than two different labels")
            return {"labels": names, "texts": len(self.columns.texts), "multi_label": True}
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
            is_gap = 2 * numbers > file.count and key in GAPS
            require(
                not (is_gap or _ERROR.fullmatch(key) or is_gap_among_texts(label, "+" in counts)),
                f"{file.path}, {place}: {label!r} is no label; fill it in, or remove the row",
            )
        usual = median_high(counts.values())
        if rare := [key for key, count in counts.items() if count == 1 or 10 * count < usual]:
            place = next(place for place, label in given if label_key(label) in rare)
            listed = ", ".join(f"{key!r:.40} ({counts[key]:,})" for key in rare[:10])
            log.warning("%s, %s: these classes have very few rows: %s.", file.path, place, listed)
        return {"labels": labels, "texts": len(self.columns.texts)}

    def gold(self, row: Row) -> int:
        return self.label_index(row, self.single_label(row))

    def read(self, example: Example, logits: Arrays) -> Answer:
        chances = softmax(logits[0])
        return {
            "prediction": self.head.labels[chances.argmax()],
            "confidence": float(chances.max()),
        }

    def in_full(self, example: Example, logits: Arrays) -> Answer:
        chances = (sigmoid if self.head.multi_label else softmax)(logits[0]).tolist()
        by_label = dict(zip(self.head.labels, chances, strict=True))
        return self.read(example, logits) | {"probabilities": by_label}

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


class MultiLabel(Classify):
    """Each label is a decision of its own."""

    def gold(self, row: Row) -> Any:
        cell = structured(self.label(row))
        given = {
            self.label_index(row, str(one)) for one in (cell if isinstance(cell, list) else [cell])
        }
        return [index in given for index in range(len(self.head.labels))]

    def decisions(self, example: Example, logits: Sequence[Any]) -> list[Any]:
        return [logits[0][:, None]]

    def targets(self, example: Example) -> list[Sequence[float]]:
        return [self.gold(example.row)]

    def losses(self, scores: Any, gold: Any) -> Any:
        return scores[:, 0].logaddexp(scores.new_zeros(())) - gold * scores[:, 0]

    def read(self, example: Example, logits: Arrays) -> Answer:
        chosen = list(compress(self.head.labels, logits[0] > 0))
        return {"prediction": chosen, "confidence": float(sigmoid(np.abs(logits[0])).min())}

    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        gold = set(compress(self.head.labels, self.gold(example.row)))
        found = set(answer["prediction"])
        return gold == found, len(gold & found), len(gold) + len(found)

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        _, hits, both = tallies.sum(1).tolist()
        return {"accuracy": float(tallies[0].mean()), "f1": 2 * hits / max(1, both)}


class Regress(OfTexts, LabelledTask):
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

    def losses(self, scores: Any, gold: Any) -> Any:
        return ((scores[:, 0] - gold) / self.head.deviation).square()

    def read(self, example: Example, logits: Arrays) -> Answer:
        score, activation = logits[0][0], self.head.score_activation
        if activation:
            score = sigmoid(score) if activation == "sigmoid" else np.tanh(score)
        return {"prediction": float(score)}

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


class Similarity(Regress):
    """Scores an embedder by the cosines of pairs."""

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        return EmbedEach(self.columns, None, self.tokenizer).examples(rows)

    def read(self, example: Example, logits: Arrays) -> Answer:
        a, b = logits
        return {"prediction": float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-12))}

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        return {name: value for name, value in super().scores(tallies).items() if name != "rmse"}


class Choose(LabelledTask):
    def choices(self, row: Row) -> list[str]:
        columns = self.columns.choices
        if len(columns) == 1:
            cell = structured(row.cells[columns[0]])
            cell = cell.get("text") if isinstance(cell, dict) else cell
            found = [tidy(str(choice)) for choice in cell] if isinstance(cell, list) else []
        else:
            found = [self.text(row, column) for column in columns]
            while len(found) > 2 and not found[-1]:
                found.pop()
        require(
            len(found) > 1,
            f"{self.columns.file.place(row, columns[0])} holds no list of two or more choices",
        )
        return found

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        examples = []
        for row in rows:
            prompt = " ".join(self.text(row, column) for column in self.columns.texts)
            examples.append(self.paired(row, prompt, self.choices(row)))
        return examples

    @cached_property
    def _first_number(self) -> int:
        """Labels count from 0, unless none is 0 and one is past the last choice."""
        past_the_last = False
        for row in self.columns.file:
            number = whole_number(self.single_label(row))
            if number == 0:
                return 0
            past_the_last |= number == len(self.choices(row))
        return int(past_the_last)

    @cached_property
    def _labels_are_choices(self) -> bool:
        rows = self.columns.file
        return all(label_key(self.single_label(r)) in map(label_key, self.choices(r)) for r in rows)

    def gold(self, row: Row) -> int:
        label, choices = label_key(self.single_label(row)), list(map(label_key, self.choices(row)))
        listed = structured(row.cells[self.columns.choices[0]])
        marks = listed.get("label", []) if isinstance(listed, dict) else []
        namings = [marks, choices] if self._labels_are_choices else [marks]
        if len(self.columns.choices) > 1:
            namings.append([self.columns.file.names[column] for column in self.columns.choices])
        for names in namings:
            if label in (keys := [label_key(str(name)) for name in names[: len(choices)]]):
                return keys.index(label)
        number = whole_number(label)
        letter = ord(label) - ord("a") if len(label) == 1 else -1
        index = letter if number is None else number - self._first_number
        if not 0 <= index < len(choices) and label not in choices:
            raise self.bad_label(
                row,
                f"{label!r:.40} is none of its {len(choices)} choices, by number, letter or text",
            )
        return index if 0 <= index < len(choices) else choices.index(label)

    def read(self, example: Example, logits: Arrays) -> Answer:
        chances = softmax(joined(logits))
        index = int(chances.argmax())
        choice = self.choices(example.row)[index]
        return {"prediction": index, "confidence": float(chances[index]), "choice": choice}

    def in_full(self, example: Example, logits: Arrays) -> Answer:
        return self.read(example, logits) | {"probabilities": softmax(joined(logits)).tolist()}

    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        return (answer["prediction"] == self.gold(example.row),)

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        return {"accuracy": float(tallies.mean())}
