"""Streams generated text. It never emits half a character, or any part of a stop string."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from loopfold.config.sampling import Sampling
from loopfold.config.schedule import Depth
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.decoding.generation import continue_rows, end_tokens
from loopfold.decoding.interface import CausalModel

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what decoding makes of the first bytes of a character
LOOK_BACK = 8  # tokens of the prompt, since a token's spacing may depend on those before it
FIRST_MARK = 0x10FF00  # private characters from here on stand for special tokens in stop strings


class TextStream:
    """Turns one sequence's tokens into pieces of text that will not change.

    `special` has the special tokens that are part of the stop strings, which decoding hides.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        special: Mapping[int, str] | None = None,
    ) -> None:
        self.decode, self.stopped = decode, False
        self.marks: dict[int, str] = {}
        marked = stops
        for token, text in sorted((special or {}).items(), key=lambda one: -len(one[1])):
            self.marks[token] = chr(FIRST_MARK + len(self.marks))
            marked = [stop.replace(text, self.marks[token]) for stop in marked]
        self.stops = tuple(dict.fromkeys([*stops, *marked]))
        self._unmarked = dict.fromkeys(map(ord, self.marks.values()))
        # Start between characters: some decoders garble all the bytes after a partial one.
        tails = (prompt[-size:] for size in range(LOOK_BACK, 2 * LOOK_BACK))
        whole = (tail for tail in tails if not decode(tail).startswith(UNFINISHED))
        self._ids = list(next(whole, prompt[-LOOK_BACK:]))
        self._known = len(self._ids)  # how many of the ids have been turned into text
        self._held = ""  # text that may turn out to begin a stop string

    def add(self, token: int) -> str:
        """Takes the next token, and returns whatever text has become final."""
        if token in self.marks:
            return self._release(self._held + self.marks[token])
        self._ids.append(token)
        new = self._new_text()
        if not new or new.endswith(UNFINISHED):
            # A stop string may end just before half a character, in the same token.
            whole = self._held + new.rstrip(UNFINISHED)
            return self._release(whole) if any(stop in whole for stop in self.stops) else ""
        self._ids = self._ids[self._known :]
        self._known = len(self._ids)
        return self._release(self._held + new)

    def close(self) -> str:
        """Returns the text that is still held back, without any unfinished last character."""
        rest = "" if self.stopped else self._held + self._new_text().rstrip(UNFINISHED)
        return rest.translate(self._unmarked)

    def _new_text(self) -> str:
        return self.decode(self._ids)[len(self.decode(self._ids[: self._known])) :]

    def _release(self, text: str) -> str:
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped = True
            return text[: min(found)].translate(self._unmarked)
        places = range(len(text))
        open_at = (at for at in places if any(stop.startswith(text[at:]) for stop in self.stops))
        cut = next(open_at, len(text))
        self._held = text[cut:]
        return text[:cut].translate(self._unmarked)


def continue_texts(
    model: CausalModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    depth: Depth,
    stops: Sequence[str] = (),
    on_text: Callable[[int, str], object] | None = None,
    keeps_prompt: bool = False,
) -> list[str]:
    """Generates the text after each prompt, up to a stop string.

    `on_text` gets the prompt's index and each new piece, as it comes.
    """
    sampling = replace(sampling, stop_tokens=(*sampling.stop_tokens, *tokenizer.unseen(stops)))
    texts = {text for stop in stops for text in tokenizer.special_pattern.findall(stop) if text}
    special = {token: text for text in texts for token in tokenizer.unseen([text])}
    streams = [TextStream(tokenizer.decode, prompt, stops, special) for prompt in prompts]
    pieces: list[list[str]] = [[] for _ in prompts]
    ends = end_tokens(model, sampling)

    def keep(row: int, piece: str) -> None:
        pieces[row].append(piece)
        if on_text and piece:
            on_text(row, piece)

    def on_token(row: int, token: int) -> bool:
        if token not in ends or token in streams[row].marks:
            keep(row, streams[row].add(token))
        return streams[row].stopped

    continue_rows(model, prompts, sampling, depth, on_token, keeps_prompt)
    for row, stream in enumerate(streams):
        keep(row, stream.close())
    return ["".join(row) for row in pieces]
