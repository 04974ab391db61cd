"""Multiple choice: the prompt is paired with each choice, and the pairs compete in one softmax."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from loopfold.data.tables.rows import Row
from loopfold.encoders.tasks.labelling import label_key, structured, tidy, whole_number
from loopfold.encoders.tasks.task import (
    Answer,
    Arrays,
    Example,
    LabelledTask,
    joined,
    softmax,
)
from loopfold.errors import require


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
