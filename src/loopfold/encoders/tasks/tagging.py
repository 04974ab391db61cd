"""A tag for each word, read from its first token. Long sentences are read in windows."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loopfold.data.tables.conll import entities, marks_entities, require_known_scheme
from loopfold.data.tables.names import WORDS, plain
from loopfold.data.tables.rows import Row
from loopfold.encoders.pair_tokenizer import window_starts
from loopfold.encoders.tasks.labelling import label_names, structured, tidy
from loopfold.encoders.tasks.task import (
    Answer,
    Arrays,
    Example,
    LabelledTask,
    joined,
    softmax,
)
from loopfold.errors import require

_WORD = re.compile(
    r"[\u3400-\u9fff]|[^\s\u3400-\u9fff!-/:-@\[-`{-~\u2010-\u2027\u3001\u3002«»¿¡]+|\S"
)


class _Words(NamedTuple):
    words: list[str]
    places: list[int]  # the index of each word's first token in the concatenated pieces


class Tag(LabelledTask):
    @cached_property
    def _is_split(self) -> bool:
        """Whether the column is already split into words by spaces, and is not running text."""
        name = self.columns.file.names[self.columns.texts[0]]
        return self.columns.label is not None or plain(name) in WORDS

    @cached_property
    def _has_entities(self) -> bool:
        return marks_entities(self.head.labels)

    def words(self, row: Row) -> list[str]:
        cell = structured(row.cells[self.columns.texts[0]])
        if isinstance(cell, list):
            return list(map(str, cell))
        text = self.text(row, self.columns.texts[0])
        return text.split() if self._is_split else _WORD.findall(text)

    def tags(self, row: Row) -> list[str]:
        words = len(self.words(row))
        cell = structured(self.label(row)) if words else []
        tags = [str(tag).strip() for tag in (cell.split() if isinstance(cell, str) else cell)]
        if len(tags) != words or "" in tags:
            raise self.bad_label(row, f"there are {sum(map(bool, tags))} tags for {words} words")
        return tags

    def learn_head(self) -> dict[str, Any]:
        labels = label_names(tag for row in self.columns.file for tag in self.tags(row))
        require(len(labels) > 1, f"{self.columns.file.path} has fewer than two different tags")
        require_known_scheme(labels, self.columns.file.path)
        return {"labels": labels}

    def gold(self, row: Row) -> list[int]:
        return [self.label_index(row, tag) for tag in self.tags(row)]

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        sentences, room = list(map(self.words, rows)), self.tokenizer.room(1)
        overlap, examples = room // 4, []
        for row, words in zip(rows, sentences, strict=True):
            self.require_readable(row, self.columns.texts[0], sum(map(len, words)))
        encodings = self.tokenizer.encode_words(sentences)
        for row, words, encoding in zip(rows, sentences, encodings, strict=True):
            ids, starts = encoding.ids, window_starts(len(encoding), room, overlap)
            pieces = [self.tokenizer.join(ids[start : start + room]) for start in starts]
            # A word that makes no token, such as a lone zero-width space, takes the next one's.
            firsts = (
                np.array(encoding.word_ids)
                .searchsorted(range(len(words)))
                .clip(0, max(0, len(ids) - 1))
            )
            # Where two windows overlap, use the one in which the token is further from the edge.
            windows = ((firsts - overlap // 2) // starts.step).clip(0, len(starts) - 1)
            places = firsts + windows * (self.tokenizer.limit - starts.step) + pieces[0].start
            examples.append(Example(row, pieces, notes=_Words(words, places.tolist())))
        return examples

    def decisions(self, example: Example, logits: Sequence[Any]) -> list[Any]:
        return [joined(logits)[example.notes.places]]

    def targets(self, example: Example) -> list[Sequence[float]]:
        return [self.gold(example.row)]

    def read(self, example: Example, logits: Arrays) -> Answer:
        every = softmax(self.decisions(example, logits)[0])
        chances, indices = every.max(1), every.argmax(1)
        words, tags = example.notes.words, [self.head.labels[index] for index in indices.tolist()]
        answer = {"prediction": tags, "confidence": min(chances.tolist(), default=1.0)}
        if self._has_entities:
            answer["entities"] = [
                [" ".join(words[start:stop]), kind] for start, stop, kind in entities(tags)
            ]
        return answer if self._is_split else answer | {"words": words}

    def in_full(self, example: Example, logits: Arrays) -> Answer:
        """Words that came as a list are placed as if joined by spaces."""
        answer, words = self.read(example, logits), example.notes.words
        column = self.columns.texts[0]
        row, chances = example.row, softmax(self.decisions(example, logits)[0])
        if not isinstance(row.cells[column], str):
            row, column = Row(row.place, [" ".join(words)]), 0
        text, places, stop = self.text(row, column), [], 0
        for word in map(tidy, words):
            start = max(stop, text.find(word, stop))
            places.append((start, stop := start + len(word)))
        answer["words"] = words
        answer["probabilities"] = [
            dict(zip(self.head.labels, own, strict=True)) for own in chances.tolist()
        ]
        if self._has_entities:
            answer["entities"] = [
                self.as_typed(row, column, places[first][0], places[end - 1][1])
                | {"label": kind, "confidence": float(chances[first:end].max(1).min())}
                for first, end, kind in entities(answer["prediction"])
            ]
        return answer

    def cells(self, answer: Answer) -> Answer:
        lists = answer.keys() & {"prediction", "words"}
        return answer | {name: " ".join(answer[name]) for name in lists}

    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        gold, tags = [self.head.labels[i] for i in self.gold(example.row)], answer["prediction"]
        right = sum(ours == theirs for ours, theirs in zip(tags, gold, strict=True))
        wanted, found = set(entities(gold)), set(entities(tags))
        return right, len(gold), len(wanted & found), len(wanted), len(found)

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        right, words, hits, wanted, found = tallies.sum(1).tolist()
        scores = {"accuracy": right / max(1, words)}
        if self._has_entities:
            scores["f1"] = 2 * hits / max(1, wanted + found)
            scores |= {"precision": hits / max(1, found), "recall": hits / max(1, wanted)}
        return scores
