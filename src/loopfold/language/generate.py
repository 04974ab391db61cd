"""`loopfold generate` continues text with a language model, or chats with it."""

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from loopfold.chat_template import Message
from loopfold.command import takes
from loopfold.config.options import Result
from loopfold.config.schedule import depth_of
from loopfold.data.text.chats import prompt_ids
from loopfold.errors import LoopfoldError, require
from loopfold.interop.load import open_model
from loopfold.language.options import Generate
from loopfold.language.streaming import continue_texts
from loopfold.models.language import LanguageModel
from loopfold.report.text import BETWEEN_TEXTS, show

log = logging.getLogger(__name__)


@takes(Generate)
def generate(options: Generate) -> Result:
    """Continues each prompt with a language model, or with `chat` answers it.

    The result's `texts` has each prompt with its continuation, or a chat's answers. `text` is the
    first of them, and `seed` repeats the sampling.
    """
    for text in (*options.prompt, options.system or ""):
        _require_unicode(text)
    model = open_model(
        options.model,
        LanguageModel,
        options.device,
        loops=options.loops,
        int8=options.int8,
        to_decode=True,
    )
    writer = _Writer(model, options)
    if not options.chat:
        texts = writer.continuations(options.prompt)
    elif options.prompt:
        texts = writer.answers([[{"role": "user", "content": text}] for text in options.prompt])
    else:
        texts = writer.converse()
    return {"text": texts[0] if texts else "", "texts": texts, "seed": writer.seed}


class _Writer:
    """Generates text as the options say, and prints it as it comes if they ask for that."""

    def __init__(self, model: LanguageModel, options: Generate) -> None:
        self.model, self.options = model, options
        self.tokenizer = model.corpus_tokenizer()
        require(
            model.chat_template or not options.chat,
            f"{options.model} has no chat template, so it only continues text; leave out --chat, "
            "or train it on records of messages",
        )
        self.sampling = options.sampling(model.config.generation)
        self.depth = depth_of(model.config, options.loops, options.threshold)
        self.seed = torch.Generator().seed() >> 1 if options.seed is None else options.seed

    def continuations(self, prompts: Sequence[str]) -> list[str]:
        tokenizer, start = self.tokenizer, self.model.config.start_token
        if tokenizer.chat and not any(map(tokenizer.special_pattern.search, prompts)):
            log.warning("This model has a chat template. To ask it something, add --chat.")
        ids = [tokenizer.encode_prompt(text.replace("\r\n", "\n"), start) for text in prompts]
        return self._write(ids, prompts)

    def answers(self, conversations: Sequence[Sequence[Message]]) -> list[str]:
        ids = [self._fitted(turns) for turns in conversations]
        return [text.lstrip() for text in self._write(ids, [""] * len(ids))]

    def _fitted(self, turns: Sequence[Message]) -> list[int]:
        """Returns a chat's ids, less the oldest turns if they leave no room for an answer."""
        system, config = self.options.system, self.model.config
        opening = [] if system is None else [{"role": "system", "content": system}]
        room = config.context - min(self.sampling.max_new_tokens, config.context // 4)
        for first in range(0, len(turns), 2):
            ids = prompt_ids(self.tokenizer, [*opening, *turns[first:]], config.start_token)
            if len(ids) <= room:
                break
        require(
            len(ids) < config.context,
            f"with the system message, the question has {len(ids):,} tokens, and the model reads "
            f"only {config.context:,}; shorten them",
        )
        return ids

    def converse(self) -> list[str]:
        """Answers each line of the standard input, and returns the answers."""
        turns: list[Message] = []
        require(sys.stdin, "standard input is closed; give a --prompt")
        if is_terminal := sys.stdin.isatty():
            log.info("Type a message and press Enter. Ctrl-D ends the conversation.")
        with suppress(EOFError):
            while True:
                if line := input("> " if is_terminal else "").strip():
                    _require_unicode(line)
                    turns += self._exchange(turns, line, is_terminal)
        return [turn["content"] for turn in turns[1::2]]

    def _exchange(self, turns: list[Message], line: str, may_try_again: bool) -> list[Message]:
        question = {"role": "user", "content": line}
        try:
            answer = self.answers([[*turns, question]])[0]
        except LoopfoldError as error:
            if not may_try_again:
                raise
            log.error("%s", error)
            return []
        return [question, {"role": "assistant", "content": answer}]

    def _write(self, prompts: Sequence[Sequence[int]], openings: Sequence[str]) -> list[str]:
        """Returns each prompt's continuation after its opening. The first is streamed."""
        options, tokenizer = self.options, self.tokenizer
        unshown = [openings[0]]  # until the first piece, so that a refusal or a note comes before

        def on_text(row: int, piece: str) -> None:
            if options.stream and row == 0:
                piece = piece.lstrip() if options.chat and unshown else piece
                show("".join(unshown) + piece, end="")
                unshown.clear()

        turn_end = [tokenizer.chat.eos_token] if options.chat and tokenizer.chat else []
        stop_tokens = (*options.stop_tokens, *tokenizer.unseen(turn_end))
        sampling = replace(self.sampling, seed=self.seed, stop_tokens=stop_tokens)
        new = continue_texts(
            self.model,
            tokenizer,
            prompts,
            sampling,
            self.depth,
            options.stop,
            on_text,
            options.chat,
        )
        texts = [opening + text for opening, text in zip(openings, new, strict=True)]
        if options.stream:
            show(BETWEEN_TEXTS.join(["".join(unshown), *texts[1:]]))
        return texts


def _require_unicode(text: str) -> None:
    require(
        text == text.encode(errors="replace").decode(),
        "the prompt is not valid Unicode; check the terminal's encoding",
    )
