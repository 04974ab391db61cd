"""Tokenizes a text or a pair for an encoder, with special tokens such as [CLS] and [SEP]."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from tokenizers import Encoding, pre_tokenizers

from loopfold.config.model import ModelConfig
from loopfold.config.options import ModelSource
from loopfold.data.text.tokenizer import as_plain_text, cut_side, encoding_errors, read_backend
from loopfold.errors import LoopfoldError, require, require_range
from loopfold.models.stored import TOKENIZER

MIN_READ, READ_PER_TOKEN = 100_000, 100  # characters that are read of a very long text
ANSWER_WINDOW = 384  # the default length for answering questions, in tokens

T = TypeVar("T", str, list[int])


class Piece(NamedTuple):
    """Holds one input sequence, with its special tokens."""

    ids: list[int]
    types: list[int] | None  # None for a single text
    start: int  # where its last text begins


class PairTokenizer:
    """Makes pieces of at most `limit` tokens. `prefix` goes before each text that is embedded."""

    def __init__(self, tokenizer_json: str, source: object, limit: int, prefix: str = "") -> None:
        self._backend = backend = read_backend(tokenizer_json, source)
        self.prefix, self.cuts_left = prefix, cut_side(backend) == "left"
        as_plain_text(backend)
        self.size: int = max(backend.get_vocab().values()) + 1
        # Post-processing texts of one token shows where the special tokens go.
        probe = self.encode(["a"])[0]
        require(probe.ids, f"{source} makes no token of the text 'a'; use another tokenizer")
        probe.truncate(1)
        self._patterns = {count: self._pattern(probe, count) for count in (1, 2)}
        self.limit = limit
        require(
            self.room(2) >= 2,
            f"a length of {limit} leaves no room for text beside the special tokens; raise it",
        )

    def _pattern(self, probe: Encoding, count: int) -> list[tuple[int | None, int]]:
        """Returns the template for `count` texts, as (id, token type). None stands for a text."""
        whole = self._backend.post_process(probe, probe if count == 2 else None)
        marks = zip(whole.ids, whole.type_ids, whole.special_tokens_mask, strict=True)
        return [(id_ if special else None, type_) for id_, type_, special in marks]

    def room(self, texts: int) -> int:
        """Returns how many tokens are left for 1 or 2 texts, beside the special tokens."""
        return self.limit - len(self._patterns[texts]) + texts

    def encode(self, texts: Sequence[str]) -> list[Encoding]:
        """Tokenizes whole texts, without special tokens."""
        with encoding_errors():
            return self._backend.encode_batch(texts, add_special_tokens=False)

    def leading_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenizes only enough of each text for `fit`, since a character takes 250 bytes."""
        size = max(MIN_READ, READ_PER_TOKEN * self.limit)
        return [found.ids for found in self.encode([self._kept(text, size) for text in texts])]

    def _kept(self, items: T, size: int) -> T:
        return items[max(0, len(items) - size) :] if self.cuts_left else items[:size]

    def encode_words(self, sentences: Sequence[list[str]]) -> list[Encoding]:
        """Tokenizes sentences that are already split into words."""
        splitter = self._backend.pre_tokenizer
        if isinstance(splitter, pre_tokenizers.ByteLevel):  # a word's space is part of its token
            sentences = [[f" {word}" for word in words] for words in sentences]
        with encoding_errors():
            return self._backend.encode_batch(sentences, True, add_special_tokens=False)

    def join(self, *texts: list[int]) -> Piece:
        """Puts the special tokens around one text or a pair."""
        ids: list[int] = []
        types: list[int] = []
        left, start = iter(texts), 0
        for special, type_ in self._patterns[len(texts)]:
            start = len(ids) if special is None else start
            ids += next(left) if special is None else [special]
            types += [type_] * (len(ids) - len(types))
        return Piece(ids, types if len(texts) > 1 else None, start)

    def fit(self, *texts: list[int]) -> tuple[Piece, bool]:
        """Joins the texts, truncating the longer one first. Also returns whether it truncated."""
        room = self.room(len(texts))
        if sum(map(len, texts)) <= room:
            return self.join(*texts), False
        if len(texts) == 1:
            return self.join(self._kept(texts[0], room)), True
        shorter = min(*map(len, texts), room // 2)
        first = shorter if len(texts[0]) <= len(texts[1]) else room - shorter
        return self.join(self._kept(texts[0], first), self._kept(texts[1], room - first)), True


def tokenizer_for(
    config: ModelConfig,
    tokenizer_json: str | None,
    model: ModelSource,
    max_length: int | None,
    task: str,
) -> PairTokenizer:
    """Returns a model's tokenizer for a task."""
    assert config.encoder
    if tokenizer_json is None:
        raise LoopfoldError(
            f"{model} has no {TOKENIZER}, so it takes only ids; put its tokenizer there"
        )
    if config.learned_positions:
        require_range(f"for {model}, max_length", max_length, 1, config.context)
    head, stored = config.encoder.head, config.encoder.max_length
    usual = stored or config.context
    if task == "answer" and not (stored and head and head.task == task):
        usual = min(ANSWER_WINDOW, config.context)
    prefix = config.encoder.text_prefix if task == "embed" else None
    source = f"{model}/{TOKENIZER}" if model.path else "the tokenizer"
    tokenizer = PairTokenizer(tokenizer_json, source, max_length or usual, prefix or "")
    config.require_vocabulary(tokenizer.size, source)
    return tokenizer
