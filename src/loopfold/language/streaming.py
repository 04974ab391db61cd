"""Streams generated text. It never emits half a character, or any part of a stop string."""

from collections.abc import Callable, Sequence

from loopfold.config.sampling import Sampling
from loopfold.config.schedule import Depth
from loopfold.nn.decoding.causal import CausalModel
from loopfold.nn.decoding.generation import continue_rows, end_tokens

Decode = Callable[[Sequence[int]], str]

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what decoding makes of the first bytes of a character
LOOK_BACK = 8  # tokens of the prompt, since a token's spacing may depend on those before it


class TextStream:
    """Turns one sequence's tokens into pieces of text that will not change."""

    def __init__(self, decode: Decode, prompt: Sequence[int], stops: Sequence[str] = ()) -> None:
        self.decode, self.stops, self.stopped = decode, stops, False
        # Start between characters: some decoders garble all the bytes after a partial one.
        tails = (prompt[-size:] for size in range(LOOK_BACK, 2 * LOOK_BACK))
        whole = (tail for tail in tails if not decode(tail).startswith(UNFINISHED))
        self._ids = list(next(whole, prompt[-LOOK_BACK:]))
        self._known = len(self._ids)  # how many of the ids have been turned into text
        self._held = ""  # text that may turn out to begin a stop string

    def add(self, token: int) -> str:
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
        """The text that is still held back, without any unfinished last character."""
        return "" if self.stopped else self._held + self._new_text().rstrip(UNFINISHED)

    def _new_text(self) -> str:
        return self.decode(self._ids)[len(self.decode(self._ids[: self._known])) :]

    def _release(self, text: str) -> str:
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        places = range(len(text))
        open_at = (at for at in places if any(stop.startswith(text[at:]) for stop in self.stops))
        cut = next(open_at, len(text))
        self._held = text[cut:]
        return text[:cut]


def continue_texts(
    model: CausalModel,
    decode: Decode,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    depth: Depth,
    stops: Sequence[str],
    on_text: Callable[[int, str], object] | None = None,
) -> list[str]:
    """The text after each prompt. `on_text` gets the prompt's index and each new piece."""
    streams = [TextStream(decode, prompt, stops) for prompt in prompts]
    pieces: list[list[str]] = [[] for _ in prompts]
    ends = end_tokens(model, sampling)

    def keep(row: int, piece: str) -> None:
        pieces[row].append(piece)
        if on_text and piece:
            on_text(row, piece)

    def on_token(row: int, token: int) -> bool:
        if token not in ends:
            keep(row, streams[row].add(token))
        return streams[row].stopped

    continue_rows(model, prompts, sampling, depth, on_token)
    for row, stream in enumerate(streams):
        keep(row, stream.close())
    return ["".join(row) for row in pieces]
