"""Tasks with an output for each token: tagging words, and finding an answer in its context.

Their texts are not truncated. A long one is read in windows that overlap.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loopfold.data.tables.conll import entities, marks_entities, require_known_scheme
from loopfold.data.tables.names import WORDS, plain
from loopfold.data.tables.rows import Row
from loopfold.encoders.tasks.labelling import as_list, label_names, structured, tidy, whole_number
from loopfold.encoders.tasks.task import Answer, Arrays, Example, LabelledTask, joined, softmax
from loopfold.errors import require

MAX_WHOLE_TEXT = 1_000_000  # characters
MAX_QUESTION, MAX_ANSWER, OVERLAP = 64, 30, 128  # tokens; the last is between a context's windows

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
# A word of running text is one Chinese character, a run without punctuation, or one other mark.
_WORD = re.compile(
    r"[\u3400-\u9fff]|[^\s\u3400-\u9fff!-/:-@\[-`{-~\u2010-\u2027\u3001\u3002«»¿¡]+|\S"
)


class _Windowed(LabelledTask):
    def windows(self, tokens: int, room: int, overlap: int) -> range:
        """Returns the index of each window's first token."""
        return range(0, max(1, tokens - overlap), room - overlap)

    def require_readable(self, row: Row, column: int, characters: int) -> None:
        require(
            characters <= MAX_WHOLE_TEXT,
            f"{self.columns.file.place(row, column)} has over {MAX_WHOLE_TEXT:,} characters; "
            "split it into several rows",
        )

    def as_typed(self, row: Row, column: int, start: int, stop: int) -> Answer:
        """Returns a span of the tidied text as it was typed, with its offsets in the cell."""
        cell = row.cells[column]
        shift = len(cell) - len(cell.lstrip())
        start, stop = start + shift, stop + shift
        return {"text": cell[start:stop], "start": start, "end": stop}


class _Words(NamedTuple):
    words: list[str]
    places: list[int]  # the index of each word's first token in the concatenated pieces


class Tag(_Windowed):
    """Gives each word a tag, which is read from the word's first token."""

    @cached_property
    def _is_split(self) -> bool:
        """Tells whether the column is already split into words by spaces, unlike running text."""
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
            ids, starts = encoding.ids, self.windows(len(encoding), room, overlap)
            pieces = [self.tokenizer.join(ids[start : start + room]) for start in starts]
            # A word that makes no token, such as a lone zero-width space, takes the next one's.
            firsts = np.array(encoding.word_ids).searchsorted(range(len(words)))
            firsts = firsts.clip(0, max(0, len(ids) - 1))
            # Where two windows overlap, use the one in which the token is further from the edge.
            windows = ((firsts - overlap // 2) // starts.step).clip(0, len(starts) - 1)
            places = firsts + windows * (self.tokenizer.limit - starts.step) + pieces[0].start
            examples.append(Example(row, pieces, notes=_Words(words, places.tolist())))
        return examples

    def decisions(self, example: Example, logits: Sequence[Any]) -> list[Any]:
        return [joined(logits)[example.notes.places]]

    def targets(self, example: Example) -> list[Sequence[float]]:
        return [self.gold(example.row)]

    def decode(self, example: Example, logits: Arrays) -> Answer:
        every = softmax(self.decisions(example, logits)[0])
        probs, indices = every.max(1), every.argmax(1)
        words, tags = example.notes.words, [self.head.labels[index] for index in indices.tolist()]
        answer = {"prediction": tags, "confidence": min(probs.tolist(), default=1.0)}
        if self._has_entities:
            answer["entities"] = [
                [" ".join(words[start:stop]), kind] for start, stop, kind in entities(tags)
            ]
        return answer if self._is_split else answer | {"words": words}

    def decode_in_full(self, example: Example, logits: Arrays) -> Answer:
        """The offsets of words that came as a list are as if they were joined by spaces."""
        answer, words = self.decode(example, logits), example.notes.words
        column = self.columns.texts[0]
        row, probs = example.row, softmax(self.decisions(example, logits)[0])
        if not isinstance(row.cells[column], str):
            row, column = Row(row.place, [" ".join(words)]), 0
        text, places, stop = self.text(row, column), [], 0
        for word in map(tidy, words):
            start = max(stop, text.find(word, stop))
            places.append((start, stop := start + len(word)))
        answer["words"] = words
        answer["probabilities"] = [
            dict(zip(self.head.labels, own, strict=True)) for own in probs.tolist()
        ]
        if self._has_entities:
            answer["entities"] = [
                self.as_typed(row, column, places[first][0], places[end - 1][1])
                | {"label": kind, "confidence": float(probs[first:end].max(1).min())}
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


class _Context(NamedTuple):
    text: str
    offsets: np.ndarray  # [tokens, 2], in characters
    windows: list[range]  # of tokens


class _Gold(NamedTuple):
    texts: list[str]  # all that count as right; none if the question has no answer
    start: int | None  # of the first, in characters


class AnswerQuestions(_Windowed):
    """Answers a question with a span of its context, as in SQuAD."""

    weight = 0.5  # a start and an end make one label

    def learn_head(self) -> dict[str, Any]:
        return {"abstains": any(not self.gold(row).texts for row in self.columns.file)}

    def gold(self, row: Row) -> _Gold:
        """The cell holds a text, a list of texts, SQuAD's list of records, or a record of lists."""
        cell = structured(self.label(row))
        if isinstance(cell, dict):
            texts, starts = (as_list(cell.get(name, [])) for name in ("text", "answer_start"))
        else:
            records = [a if isinstance(a, dict) else {"text": a} for a in as_list(cell)]
            texts = [record.get("text", "") for record in records]
            starts = [record.get("answer_start", "") for record in records]
        texts = [tidy(str(text)) for text in texts]
        if "" in texts:
            raise self.bad_label(row, "an answer is empty; write [] for a question that has none")
        return _Gold(texts, whole_number(str(starts[0])) if starts else None)

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        tokenizer, (asked, told) = self.tokenizer, self.columns.texts
        texts = [self.text(row, told) for row in rows]
        for row, text in zip(rows, texts, strict=True):
            self.require_readable(row, told, len(text))
        distinct = list(dict.fromkeys(texts))  # a context usually serves several questions
        encodings = dict(zip(distinct, tokenizer.encode(distinct), strict=True))
        longest, examples = min(MAX_QUESTION, tokenizer.room(2) // 2), []
        for row, question, text in zip(rows, self.tokens(rows, asked), texts, strict=True):
            ids, room = encodings[text].ids, tokenizer.room(2) - len(question[:longest])
            starts = self.windows(len(ids), room, min(OVERLAP, room // 2))
            windows = [range(start, min(start + room, len(ids))) for start in starts]
            pieces = [tokenizer.join(question[:longest], ids[w.start : w.stop]) for w in windows]
            context = _Context(text, np.array(encodings[text].offsets).reshape(-1, 2), windows)
            examples.append(Example(row, pieces, len(question) > longest, context))
        return examples

    def _span(self, example: Example) -> tuple[int, int]:
        """Returns the first and last token of the right answer, or -1 if there is none."""
        gold, context = self.gold(example.row), example.notes
        if not gold.texts:
            return -1, -1
        text = gold.texts[0]
        # The nearest match, since trimming and line ends may have moved it from the stated place.
        places = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context.text)]
        if not places:
            problem = f"the answer {text!r:.40} is not in the context; copy it from there"
            raise self.bad_label(example.row, problem)
        if gold.start is None:  # then a whole word is likelier than a part of one
            whole = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context.text)
            places = [whole.start()] if whole else places
        start = min(places, key=lambda place: abs(place - (gold.start or 0)))
        first = np.searchsorted(context.offsets[:, 1], start, "right")
        last = np.searchsorted(context.offsets[:, 0], start + len(text)) - 1
        return int(min(first, last)), int(last)

    def decisions(self, example: Example, logits: Sequence[Any]) -> list[Any]:
        """Each window has two decisions, its start and its end, with logits [2, sequence]."""
        pairs = zip(example.pieces, logits, strict=True)
        return [found[: max(1, len(piece.ids))].T for piece, found in pairs]

    def targets(self, example: Example) -> list[Sequence[float]]:
        first, last = self._span(example)
        targets: list[Sequence[float]] = []
        for piece, window in zip(example.pieces, example.notes.windows, strict=True):
            shift, holds_answer = piece.start - window.start, first in window and last in window
            # A window without the whole answer points at its first token.
            targets.append([first + shift, last + shift] if holds_answer else [0, 0])
        return targets

    def decode(self, example: Example, logits: Arrays) -> Answer:
        prob, start, stop = self._best(example, logits)
        return {"prediction": example.notes.text[start:stop], "confidence": prob}

    def decode_in_full(self, example: Example, logits: Arrays) -> Answer:
        prob, start, stop = self._best(example, logits)
        place = self.as_typed(example.row, self.columns.texts[1], start, stop)
        return {"prediction": place["text"], "confidence": prob, **place}

    def _best(self, example: Example, logits: Arrays) -> tuple[float, int, int]:
        """Returns the best span's probability and offsets. The span is empty if it abstains."""
        context = example.notes
        spans, nulls = [], []  # each begins with its score
        for piece, window, found in zip(example.pieces, context.windows, logits, strict=True):
            scores = np.concatenate([found[:1], found[piece.start :][: len(window)]])
            probs = softmax(scores, 0)
            nulls.append((float(scores[0].sum()), float(probs[0].prod()), 0, 0))
            if window:
                pairs = scores[1:, :1] + scores[1:, 1]  # [first, last]
                allowed = np.tril(np.triu(np.ones_like(pairs, bool)), MAX_ANSWER - 1)
                first, last = divmod(int(np.where(allowed, pairs, -np.inf).argmax()), len(window))
                start, stop = context.offsets[[window[first], window[last]], [0, 1]].tolist()
                text = context.text[start:stop]
                start += len(text) - len(text.lstrip())
                prob = float(probs[1 + first, 0] * probs[1 + last, 1])
                spans.append((float(pairs[first, last]), prob, start, start + len(text.strip())))
        if self.head.abstains or not spans:
            spans.append(min(nulls))
        return max(spans)[1:]

    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        ours = _words(answer["prediction"])
        golds = [_words(text) for text in self.gold(example.row).texts or [""]]
        return ours in golds, max(_word_f1(ours, gold) for gold in golds)

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        return dict(zip(("exact_match", "f1"), tallies.mean(1).tolist(), strict=True))


def _words(text: str) -> list[str]:
    """Returns the words that SQuAD compares: without case, punctuation and articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _word_f1(ours: list[str], theirs: list[str]) -> float:
    common = (Counter(ours) & Counter(theirs)).total()
    return 2 * common / (len(ours) + len(theirs)) if ours or theirs else 1.0
