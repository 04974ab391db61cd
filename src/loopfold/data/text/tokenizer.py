"""Loads or trains a tokenizer: bytes, a BPE of the data, or one from a file or the hub."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from loopfold import chat_template
from loopfold.chat_template import ChatTemplate
from loopfold.data.sources import download, is_hub_name
from loopfold.data.text.documents import read_pieces
from loopfold.errors import LoopfoldError, first_line, require

END = "<|endoftext|>"
KNOWN_ENDS = (END, "<|end_of_text|>", "<sep>", "</s>", "<eos>", "[SEP]", "[EOS]")
KNOWN_FIRSTS, KNOWN_MASKS = ("<cls>", "[CLS]", "<s>"), ("<mask>", "[MASK]")
SAMPLE_CHARACTERS = 16 << 20  # what a BPE learns from
SAMPLE_FILES = 1024


class EncoderTokens(NamedTuple):
    """What pretraining an encoder needs to know of its tokenizer."""

    json: str
    size: int
    first: int
    separator: int
    mask: int
    first_type: int
    special: list[int]
    starts_word: list[bool]  # by id


class Tokenizer:
    """A tokenizer with an end token, which separates documents and which no text encodes to."""

    def __init__(self, backend: tokenizers.Tokenizer, model_end: int | None = None) -> None:
        """`model_end` is the id to use if the tokenizer has none of the usual end tokens."""
        self._backend = backend
        self.chat: ChatTemplate | None = None
        self.start: int | None = None  # a model's start token, for conversations that have none
        own = None if model_end is None else backend.id_to_token(model_end)
        self.end = self._special((*KNOWN_ENDS, own) if own else KNOWN_ENDS)[1]

    @cached_property
    def size(self) -> int:
        return max(self._backend.get_vocab().values()) + 1

    def _special(self, names: Sequence[str]) -> tuple[str, int]:
        """Returns the first of `names` that is a token, and its id. Adds `names[0]` if none is."""
        backend = self._backend
        name = next((name for name in names if backend.token_to_id(name) is not None), names[0])
        backend.add_special_tokens([name])
        as_plain_text(backend)
        return name, backend.get_vocab()[name]

    def for_encoder(self, first_type: int) -> "EncoderTokens":
        """Describes a copy that writes `<cls> A <sep> B <sep>`, and has a token for masks."""
        copy = Tokenizer.from_json(self.to_json(), "the tokenizer")
        first, separator, mask = map(copy._special, (KNOWN_FIRSTS, KNOWN_ENDS, KNOWN_MASKS))
        copy._backend.post_processor = encoder_template(first, separator, first_type)
        added = copy._backend.get_added_tokens_decoder()
        return EncoderTokens(
            json=copy.to_json(),
            size=copy.size,
            first=first[1],
            separator=separator[1],
            mask=mask[1],
            first_type=first_type,
            special=[id_ for id_, token in added.items() if token.special],
            starts_word=copy._word_starts(),
        )

    def _word_starts(self) -> list[bool]:
        """Returns whether each token starts a word, as decoding it after an "a" shows."""
        anchor = self.encode(["a"])[0][-1:]
        before = len(self._backend.decode(anchor))
        texts = self._backend.decode_batch([[*anchor, id_] for id_ in range(self.size)])
        rests = (text[before:] for text in texts)
        return [not (r[:1].isalnum() or r.startswith(("\ufffd", " ##"))) for r in rests]

    @classmethod
    def from_json(cls, text: str, source: object, model_end: int | None = None) -> "Tokenizer":
        """Reads the text of a tokenizer.json, which `source` names in messages."""
        return cls(read_backend(text, source), model_end)

    def to_json(self) -> str:
        """Returns the text of its tokenizer.json."""
        return self._backend.to_str()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        with encoding_errors():
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_prompt(self, text: str, start: int | None) -> list[int]:
        """Encodes a text after any `start` token. Unlike `encode`, it recognises special tokens."""
        with self._special_tokens_recognised():
            ids = self.encode([text])[0]
        return ids if start is None or ids[:1] == [start] else [start, *ids]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns a text's ids, special tokens included, and the span of characters of each."""
        with self._special_tokens_recognised(), encoding_errors():
            encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    @contextmanager
    def _special_tokens_recognised(self) -> Iterator[None]:
        self._backend.encode_special_tokens = False
        try:
            yield
        finally:
            self._backend.encode_special_tokens = True

    def spelling(self, token: int) -> str:
        """Returns a token as the vocabulary spells it."""
        return self._backend.id_to_token(token) or ""

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """A pattern that finds the special tokens in a text."""
        added = self._backend.get_added_tokens_decoder().values()
        return _any_of([token.content for token in added if token.special])

    @cached_property
    def marker_pattern(self) -> re.Pattern[str]:
        """A pattern for what may end a turn: special tokens, and added ones in brackets."""
        added = self._backend.get_added_tokens_decoder().values()
        texts = [t.content for t in added if t.special or re.fullmatch(r"[<\[].+[>\]]", t.content)]
        return _any_of(texts)

    def unseen(self, texts: Sequence[str]) -> list[int]:
        """Returns the ids of those texts that are special tokens, which decoding does not show."""
        spelt = (self.encode_prompt(text, None) for text in texts)
        return [ids[0] for ids in spelt if len(ids) == 1 and not self.decode(ids)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=True)


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def read_backend(text: str, source: object) -> tokenizers.Tokenizer:
    """Parses a tokenizer.json with the tokenizers library. `source` names it in messages."""
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise LoopfoldError(
            f"{source} is not a whole tokenizer.json of the tokenizers library: {first_line(error)}"
        ) from None


def cut_side(backend: tokenizers.Tokenizer) -> str:
    """Returns the side at which a text that is too long is cut: "left" or "right"."""
    return (backend.truncation or {}).get("direction", "right")


def as_plain_text(backend: tokenizers.Tokenizer) -> None:
    """Turns off truncation, padding and the recognition of special tokens in text."""
    backend.encode_special_tokens = True
    backend.no_truncation()
    backend.no_padding()


@contextmanager
def encoding_errors() -> Iterator[None]:
    """Turns any error of the tokenizers library into a message."""
    try:
        yield
    except Exception as error:
        raise LoopfoldError(
            f"the tokenizer cannot encode the text ({first_line(error)}); use another"
        ) from None


def encoder_template(
    first: tuple[str, int], separator: tuple[str, int], first_type: int
) -> processors.TemplateProcessing:
    """Returns the template `first A separator B separator`. Each token is its text and id."""
    tokens = [
        {"id": role, "ids": [id_], "tokens": [name]}
        for role, (name, id_) in (("cls", first), ("sep", separator))
    ]
    single = f"cls:{first_type} $A:0 sep:0"
    return processors.TemplateProcessing(single, f"{single} $B:1 sep:1", tokens)


def train_bpe(
    files: Sequence[Path], field: str | None, size: int, encoding: str | None = None
) -> Tokenizer:
    """Trains a byte-level BPE of at most `size` tokens. A small text gives fewer."""
    backend = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(list(_sample(files, field, encoding)), trainer)
    return Tokenizer(backend)


def given_tokenizer(name: str) -> Tokenizer:
    """Loads the tokenizer named by "bytes", a tokenizer.json, its folder or a hub name."""
    if name == "bytes":
        return Tokenizer(_byte_level(models.BPE(_byte_vocabulary(), [])))
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "tokenizer.json"
    elif not path.exists() and is_hub_name(name) and not name.endswith(".json"):
        path = (
            download(name, ["tokenizer.json", *chat_template.FILES], "bpe, bytes or a file")
            / "tokenizer.json"
        )
    require(
        path.is_file(), f"{path} does not exist; give bpe, bytes, a tokenizer.json or a hub name"
    )
    tokenizer = Tokenizer.from_json(path.read_text("utf-8-sig", errors="replace"), path)
    tokenizer.chat = chat_template.read_template(path.parent)
    return tokenizer


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _byte_vocabulary() -> dict[str, int]:
    """Gives each byte its own value as its id. ByteLevel spells unprintable bytes from U+0100."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    return {chr(b) if chr(b) in alphabet else next(stand_ins): b for b in range(256)}


def _sample(files: Sequence[Path], field: str | None, encoding: str | None) -> Iterator[str]:
    """Yields the beginnings of files from all over the corpus, `SAMPLE_CHARACTERS` at most."""
    chosen = sorted(files[:: -(-len(files) // SAMPLE_FILES)], key=lambda path: path.stat().st_size)
    left = SAMPLE_CHARACTERS
    for done, path in enumerate(chosen):  # what a small file does not use goes to the larger
        stop_at = left - left // (len(chosen) - done)
        for piece in read_pieces([path], field, encoding):
            yield piece.text
            left -= len(piece.text)
            if left <= stop_at:
                break
