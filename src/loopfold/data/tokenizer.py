"""Tokenizers: bytes, a BPE trained on the data, or one from a file or the Hugging Face hub."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from loopfold.data.documents import read_pieces
from loopfold.errors import LoopfoldError, first_line, require

END = "<|endoftext|>"
KNOWN_ENDS = (END, "<|end_of_text|>", "</s>", "<eos>", "[SEP]", "[EOS]")
SAMPLE_CHARACTERS = 16 << 20  # what a BPE learns from
SAMPLE_FILES = 1024


class Tokenizer:
    """A tokenizer with an end token, which parts documents and which no text can spell."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        end = next((name for name in KNOWN_ENDS if backend.token_to_id(name) is not None), END)
        backend.add_special_tokens([end])
        backend.encode_special_tokens = True
        backend.no_truncation()
        backend.no_padding()
        self._backend, vocabulary = backend, backend.get_vocab()
        self.end: int = vocabulary[end]
        self.size: int = max(vocabulary.values()) + 1

    @classmethod
    def from_json(cls, text: str, source: object) -> "Tokenizer":
        try:
            return cls(tokenizers.Tokenizer.from_str(text))
        except Exception as error:  # the library raises nothing narrower
            raise LoopfoldError(
                f"{source} is not a whole tokenizer.json of the tokenizers library: "
                + first_line(error)
            ) from None

    def to_json(self) -> str:
        return self._backend.to_str()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise LoopfoldError(
                f"the tokenizer cannot encode the text ({first_line(error)}); use another"
            ) from None
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=True)


def train_bpe(files: Sequence[Path], field: str | None, size: int) -> Tokenizer:
    """A byte-level BPE of at most `size` tokens; a small text gives fewer."""
    backend = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(list(_sample(files, field)), trainer)
    return Tokenizer(backend)


def given_tokenizer(name: str) -> Tokenizer:
    """`bytes`, a tokenizer.json, a folder that has one, or a hub name."""
    if name == "bytes":
        return Tokenizer(_byte_level(models.BPE(_byte_vocabulary(), [])))
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "tokenizer.json"
    elif not path.exists() and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", name):
        path = _download(name)
    require(
        path.is_file(), f"{path} does not exist; give bpe, bytes, a tokenizer.json or a hub name"
    )
    return Tokenizer.from_json(path.read_text("utf-8-sig", errors="replace"), path)


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import, and seldom needed

    try:
        return Path(hf_hub_download(name, "tokenizer.json"))
    except Exception:  # the hub's client and its HTTP library share no base class
        raise LoopfoldError(
            f"the tokenizer {name!r} is not bpe, bytes or a file, and the Hugging Face hub did "
            "not give it; check the name, the network and, for a gated model, your login"
        ) from None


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


def _sample(files: Sequence[Path], field: str | None) -> Iterator[str]:
    """The beginnings of files from all over the corpus, so that its size does not matter."""
    chosen = sorted(files[:: -(-len(files) // SAMPLE_FILES)], key=lambda path: path.stat().st_size)
    left = SAMPLE_CHARACTERS
    for done, path in enumerate(chosen):  # small files first, which leave more for the large
        stop_at = left - left // (len(chosen) - done)
        for piece in read_pieces([path], field):
            yield piece.text
            left -= len(piece.text)
            if left <= stop_at:
                break
