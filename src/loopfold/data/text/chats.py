"""Turns conversations into tokens, and records which of the tokens are answers to learn."""

import re
from collections.abc import Sequence
from itertools import groupby
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loopfold.chat_template import PLAIN, ChatTemplate, Message
from loopfold.data.text.documents import Conversation
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.errors import LoopfoldError, require
from loopfold.files import atomic

STAND_IN = "\U0010fffdanswer\U0010fffd"  # shows what a template writes after an answer
THINK, THOUGHT = "<think>", "</think>"

ANSWERS = "answers.npz"


class Sample(NamedTuple):
    """The tokens of a conversation, with a mask for the loss."""

    ids: list[int]
    learnt: list[bool]  # true for the tokens of an answer, and for the one that ends it


def template_for(tokenizer: Tokenizer) -> ChatTemplate:
    """Returns the tokenizer's chat template, or a plain one if it has none."""
    return tokenizer.chat or ChatTemplate(PLAIN, eos_token=tokenizer.spelling(tokenizer.end))


def prompt_ids(tokenizer: Tokenizer, messages: Sequence[Message], start: int | None) -> list[int]:
    """Encodes a conversation, up to where the assistant's next answer begins."""
    template = template_for(tokenizer)
    text = template.render(_defused(tokenizer, list(messages)), awaits_answer=True)
    return tokenizer.encode_prompt(text, start if template.source == PLAIN else None)


def samples_of(tokenizer: Tokenizer, conversation: Conversation) -> list[Sample]:
    """Encodes a conversation, so that each answer follows just the text that would prompt it.

    Each answer is learnt once. That takes several samples if the template writes an earlier answer
    in another way than the last.
    """
    messages = _defused(tokenizer, conversation.messages)
    texts: list[tuple[str, list[tuple[int, int]]]] = []
    for number in reversed(conversation.answers):
        try:
            text, start = _through_answer(tokenizer, conversation, messages[: number + 1])
        except LoopfoldError as error:
            raise LoopfoldError(f"{conversation.place}: {error}") from None
        if not any(longer.startswith(text) for longer, _ in texts):
            texts.append((text, []))
        next(own for longer, own in texts if longer.startswith(text)).append((start, len(text)))
    return [_encoded(tokenizer, *one) for one in reversed(texts)]


def _through_answer(
    tokenizer: Tokenizer, conversation: Conversation, messages: Sequence[Message]
) -> tuple[str, int]:
    """Returns the text up to the token that ends the last message, and where that one begins."""
    template, end, answer = template_for(tokenizer), tokenizer.spelling(tokenizer.end), messages[-1]
    if conversation.is_pair and tokenizer.chat is None:
        return messages[0]["content"] + answer["content"] + end, len(messages[0]["content"])
    variables = _defused(tokenizer, conversation.variables)
    require(
        "tool_calls" in template.source_for(variables)
        or not any(m.get("tool_calls") for m in messages),
        "it has tool_calls, which the model's chat template leaves out; put them in the content",
    )
    text = template.render(messages, False, variables)
    prompt, markers = template.render(messages[:-1], True, variables), tokenizer.marker_pattern
    stood_in = template.render([*messages[:-1], {**answer, "content": STAND_IN}], False, variables)
    _, is_found, after = stood_in.rpartition(STAND_IN)
    if is_found and not answer.get("tool_calls") and text.endswith(after):
        text = text[: len(text) - len(after)]
        if not text.startswith(prompt):
            text = prompt + _as_generated(answer, prompt)
        closing = re.match(rf"\s*+(?:{markers.pattern})", after)
        return text + (closing[0] if closing else end), len(prompt)
    # What follows only a conversation's last turn is no part of the answer.
    start = _shared_length(text, prompt, markers)
    text = text[
        : _shared_length(text, template.render(messages, True, variables), markers)
    ].rstrip()
    require(len(text) > start, "the model's chat template leaves out its answer")
    is_ended = any(one.end() == len(text) for one in markers.finditer(text, start))
    return text if is_ended else text + end, start


def _as_generated(answer: Message, prompt: str) -> str:
    """Returns an answer as it would go on from a prompt that, unlike a past turn, may think."""
    content = answer["content"].strip()
    if not prompt.rstrip().endswith(THINK):
        return content
    if THOUGHT in content:
        return content.removeprefix(THINK).lstrip()
    return f"{answer.get('reasoning_content', '')}\n{THOUGHT}\n\n{content}"


def _encoded(tokenizer: Tokenizer, text: str, spans: list[tuple[int, int]]) -> Sample:
    ids, offsets = tokenizer.encode_with_offsets(text)
    learnt = [any(a < stop and start < b for a, b in spans) for start, stop in offsets]
    return with_start(tokenizer, Sample(ids, learnt))


def start_before_samples(tokenizer: Tokenizer) -> int | None:
    """Returns the model's start token, unless it has a template, which decides that itself."""
    return tokenizer.start if template_for(tokenizer).source == PLAIN else None


def with_start(tokenizer: Tokenizer, sample: Sample) -> Sample:
    """Puts the start token before a sample, if the model needs one there."""
    start = start_before_samples(tokenizer)
    if start is None or sample.ids[0] == start:
        return sample
    return Sample([start, *sample.ids], [False, *sample.learnt])


def _shared_length(text: str, other: str, markers: re.Pattern[str]) -> int:
    """Returns the length of two texts' common prefix, cut back so as not to split a marker."""
    size = len(other if text.startswith(other) else commonprefix([text, other]))  # noqa: RUF071
    found = (one for own in (text, other) for one in markers.finditer(own))
    return min((one.start() for one in found if one.start() < size < one.end()), default=size)


def _defused(tokenizer: Tokenizer, value: Any, allowed: Sequence[str] = ()) -> Any:
    """Breaks special tokens in users' text with a zero-width space, so that none ends a turn."""
    if isinstance(value, dict):
        allowed = (THINK, THOUGHT) if value.get("role") == "assistant" else allowed
        return {key: _defused(tokenizer, own, allowed) for key, own in value.items()}
    if isinstance(value, list):
        return [_defused(tokenizer, own, allowed) for own in value]
    if isinstance(value, str):
        return tokenizer.special_pattern.sub(
            lambda m: m[0] if m[0] in allowed else f"{m[0][:1]}\u200b{m[0][1:]}", value
        )
    return value


class Answers(NamedTuple):
    """Where a store's conversations lie, and which spans of them the loss leaves out.

    Both arrays are [spans, 2], with a start and a stop in each row, in ascending order.
    """

    conversations: np.ndarray
    unlearnt: np.ndarray

    @classmethod
    def read(cls, folder: Path) -> "Answers":
        with np.load(folder / ANSWERS) as stored:
            return cls(stored["conversations"], stored["unlearnt"])

    def write(self, folder: Path) -> None:
        with atomic(folder / ANSWERS) as partial, partial.open("wb") as file:
            np.savez(file, conversations=self.conversations, unlearnt=self.unlearnt)

    def learnt(self, start: int, stop: int) -> np.ndarray:
        """Returns, for each token of a span, whether the loss counts it."""
        places = np.arange(start, stop)
        last = self.unlearnt[:, 0].searchsorted(places, "right") - 1
        return (last < 0) | (places >= self.unlearnt[last, 1])

    def within(self, start: int, stop: int) -> np.ndarray:
        """Returns the start, the stop and the last answer's stop of each conversation in a span."""
        first, last = self.conversations[:, 0].searchsorted([start, stop])
        rows = self.conversations[first:last]
        tails = self.unlearnt[self.unlearnt[:, 0].searchsorted(rows[:, 1]) - 1]
        return np.c_[rows, np.where(tails[:, 1] == rows[:, 1], tails[:, 0], rows[:, 1])]

    @property
    def longest(self) -> int:
        """The smallest context that every conversation fits in."""
        rows = self.within(0, self.conversations[-1, 1])
        return int((rows[:, 2] - rows[:, 0]).max()) - 1

    def endings(self, tokens: np.ndarray) -> list[list[int]]:
        """Returns the pairs of ids that end an answer."""
        places = np.union1d(self.unlearnt[:, 0], self.conversations[:, 1]) - 1
        before = self.unlearnt[self.unlearnt[:, 0].searchsorted(places, "right") - 1]
        around = self.conversations[self.conversations[:, 0].searchsorted(places, "right") - 1]
        is_last = (places >= before[:, 1]) & (around[:, 0] <= places) & (places < around[:, 1])
        return np.unique(tokens[places[is_last, None] + [-1, 0]], axis=0).tolist()


class AnswerMarks:
    """Collects a store's `Answers` while its tokens are written."""

    def __init__(self) -> None:
        self._records: list[list[int]] = []
        self._conversations: list[list[int]] = []
        self._unlearnt: list[list[int]] = []
        self.use_template = False

    def add(self, at: int, samples: Sequence[Sequence[bool]]) -> None:
        """Notes the loss masks of one record's samples, which follow one another from `at`."""
        self._records.append([at, at + sum(map(len, samples))])
        for learnt in samples:
            self._conversations.append([at, at + len(learnt)])
            for is_learnt, run in groupby(learnt):
                stop = at + sum(1 for _ in run)
                if not is_learnt:
                    self._unlearnt.append([at, stop])
                at = stop

    def records(self) -> np.ndarray:
        """Returns the start and the stop of each record, [records, 2]."""
        return np.array(self._records, np.int64).reshape(-1, 2)

    def move(self, spans: Sequence[Sequence[int]], places: Sequence[int]) -> None:
        """Follows spans of tokens to their new places, and forgets all that lay outside them."""
        order = np.array(spans)[:, 0].argsort()
        old, new = np.array(spans)[order], np.array(places)[order]
        for listed in filter(None, (self._records, self._conversations, self._unlearnt)):
            rows = np.array(listed)
            at = old[:, 0].searchsorted(rows[:, 0], "right") - 1
            is_kept = (at >= 0) & (rows[:, 1] <= old[at, 1])
            listed[:] = sorted((rows + (new - old[:, 0])[at, None])[is_kept].tolist())

    def answers(self) -> Answers | None:
        """Returns what was collected, or None if there was no conversation."""
        if not self._conversations:
            return None
        return Answers(np.array(self._conversations), np.array(self._unlearnt or [[0, 0]]))
