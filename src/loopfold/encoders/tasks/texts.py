"""Tasks with one output for a whole text or pair: an embedding, classes, a number or a choice."""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from statistics import median_high
from typing import TYPE_CHECKING, Any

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
from loopfold.encoders.tasks.labelling import (
    as_list,
    label_key,
    label_names,
    structured,
    tidy,
    whole_number,
)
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

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_ERROR = re.compile(r"#[a-z/0]+[!?]")  # a spreadsheet's error value, such as #DIV/0!


class _OnePiece(Task):
    """A task that reads a row's text, or its pair of texts, as one sequence."""

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        texts = zip(*(self.tokens(rows, column) for column in self.columns.texts), strict=True)
        fitted = (self.tokenizer.fit(*ids) for ids in texts)
        return [Example(row, [piece], cut) for row, (piece, cut) in zip(rows, fitted, strict=True)]


class Embed(_OnePiece):
    """Gives the pooled output of an encoder that has no head for a task."""

    def decode(self, example: Example, logits: Arrays) -> Answer:
        return {"embedding": logits[0].tolist()}

    def cells(self, answer: Answer) -> Answer:
        return {f"embedding_{index}": value for index, value in enumerate(answer["embedding"])}


class EmbedEach(Embed):
    """Embeds each text of a pair by itself."""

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


class Classify(_OnePiece, LabelledTask):
    """Gives each row one of the head's labels."""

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

    def decode(self, example: Example, logits: Arrays) -> Answer:
        probs = softmax(logits[0])
        return {"prediction": self.head.labels[probs.argmax()], "confidence": float(probs.max())}

    def decode_in_full(self, example: Example, logits: Arrays) -> Answer:
        probs = (sigmoid if self.head.multi_label else softmax)(logits[0]).tolist()
        by_label = dict(zip(self.head.labels, probs, strict=True))
        return self.decode(example, logits) | {"probabilities": by_label}

    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        return self.gold(example.row), self.label_index(example.row, answer["prediction"])

    def score(self, name: str, tallies: np.ndarray) -> float:
        if name == "accuracy" and not self.head.multi_label:  # the other metrics are slow
            return float((tallies[0] == tallies[1]).mean())
        return super().score(name, tallies)

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        from sklearn import metrics  # slow to import, and not needed to predict

        gold, predicted = tallies.astype(int)
        average = "binary" if len(self.head.labels) == 2 else "macro"
        with warnings.catch_warnings(action="ignore"):  # about classes that a sample lacks
            return {
                "accuracy": self.score("accuracy", tallies),
                "f1": float(metrics.f1_score(gold, predicted, average=average)),
                "matthews": float(metrics.matthews_corrcoef(gold, predicted)),
            }


class MultiLabel(Classify):
    """Gives each row any number of the head's labels, each by its own sigmoid."""

    def gold(self, row: Row) -> Any:
        cell = structured(self.label(row))
        given = {self.label_index(row, str(one)) for one in as_list(cell)}
        return [index in given for index in range(len(self.head.labels))]

    def decisions(self, example: Example, logits: Sequence[Any]) -> list[Any]:
        return [logits[0][:, None]]

    def targets(self, example: Example) -> list[Sequence[float]]:
        return [self.gold(example.row)]

    def losses(self, scores: "Tensor", gold: "Tensor") -> "Tensor":
        return scores[:, 0].logaddexp(scores.new_zeros(())) - gold * scores[:, 0]

    def decode(self, example: Example, logits: Arrays) -> Answer:
        chosen = list(compress(self.head.labels, logits[0] > 0))
        return {"prediction": chosen, "confidence": float(sigmoid(np.abs(logits[0])).min())}

    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        gold = set(compress(self.head.labels, self.gold(example.row)))
        found = set(answer["prediction"])
        return gold == found, len(gold & found), len(gold) + len(found)

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        _, hits, both = tallies.sum(1).tolist()
        return {"accuracy": float(tallies[0].mean()), "f1": 2 * hits / max(1, both)}


class Regress(_OnePiece, LabelledTask):
    """Predicts a number for each row."""

    @cached_property
    def _decimal_mark(self) -> str:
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
        value = number(label := self.single_label(row), self._decimal_mark)
        if value is None or abs(value) > 1e30:
            raise self.bad_label(row, f"{label!r:.40} is not a number; mend it, or remove the row")
        return value

    def losses(self, scores: "Tensor", gold: "Tensor") -> "Tensor":
        return ((scores[:, 0] - gold) / self.head.deviation).square()

    def decode(self, example: Example, logits: Arrays) -> Answer:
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


class Similarity(EmbedEach, Regress):
    """Scores an embedder by how well the cosines of pairs follow their labels."""

    def decode(self, example: Example, logits: Arrays) -> Answer:
        a, b = logits
        return {"prediction": float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-12))}

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        return {name: value for name, value in super().scores(tallies).items() if name != "rmse"}


class Choose(LabelledTask):
    """Pairs a prompt with each of its choices, and lets the pairs compete in one softmax."""

    def choices(self, row: Row) -> list[str]:
        """Returns the row's choices, from one column of lists or from a column for each."""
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
        """Labels count from 0, or from 1 if none is 0 and one is past the last choice."""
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

    def decode(self, example: Example, logits: Arrays) -> Answer:
        probs = softmax(joined(logits))
        index = int(probs.argmax())
        choice = self.choices(example.row)[index]
        return {"prediction": index, "confidence": float(probs[index]), "choice": choice}

    def decode_in_full(self, example: Example, logits: Arrays) -> Answer:
        return self.decode(example, logits) | {"probabilities": softmax(joined(logits)).tolist()}

    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        return (answer["prediction"] == self.gold(example.row),)

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        return {"accuracy": float(tallies.mean())}
