"""The base class of all models, and the tokenizer that a model offers."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from loopfold.chat_template import ChatTemplate
from loopfold.config.model import ModelConfig
from loopfold.errors import LoopfoldError, require
from loopfold.nn.trunk import Trunk

if TYPE_CHECKING:
    from loopfold.data.text.tokenizer import Tokenizer


class Model(nn.Module):
    """A model is an input map, a `Trunk` and a head.

    `save` and `load` carry its tokenizer's files and its chat template along with the weights.
    """

    kind: ClassVar[str]  # its name in config.json
    config: ModelConfig
    trunk: Trunk
    tokenizer_json: str | None = None  # the text of a tokenizer.json
    chat_template: ChatTemplate | None = None
    sentencepiece: bytes | None = None  # the tokenizer.model that llama.cpp reads
    loaded_from: Path | None = None  # the folder or hub name that `load` was given

    if TYPE_CHECKING:  # so that a `Model` from `load` may be used as the kind that it is

        def __getattr__(self, name: str) -> Any: ...

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.parameters()).device

    @property
    def tokenizer(self) -> "ModelTokenizer | Any":  # with `None`, every use would need a check
        """The tokenizer of `tokenizer_json`, with `encode` and `decode`, or None without one."""
        if self.tokenizer_json is None:
            return None
        config = self.config
        tokens = config.start_token, config.end_token
        return _kept_tokenizer(self.tokenizer_json, config.encoder is not None, *tokens)

    def corpus_tokenizer(self) -> "Tokenizer":
        """Returns a new tokenizer for documents and chats."""
        from loopfold.data.text.tokenizer import Tokenizer

        source = self.loaded_from / "tokenizer.json" if self.loaded_from else "the tokenizer"
        if self.tokenizer_json is None:
            raise LoopfoldError(
                f"{source} is missing, so the model takes only ids; give it one, as that file or "
                "as its tokenizer_json"
            )
        tokenizer = Tokenizer.from_json(self.tokenizer_json, source, self.config.end_token)
        tokenizer.chat, tokenizer.start = self.chat_template, self.config.start_token
        self.config.require_vocabulary(tokenizer.size, source)
        return tokenizer

    def extra_repr(self) -> str:
        parameters = sum(weight.numel() for weight in self.parameters())
        return f"{self.trunk.extra_repr()}, parameters={parameters:,}"


class ModelTokenizer:
    """Turns a text into the ids that a model reads, and ids back into text."""

    def __init__(self, json: str, for_encoder: bool, start: int | None, end: int | None) -> None:
        from loopfold.data.text.tokenizer import Tokenizer, read_backend

        self._backend, self._start = read_backend(json, "the model's tokenizer"), start
        self._backend.no_truncation()
        self._backend.no_padding()
        self._causal = None if for_encoder else Tokenizer(self._backend, end)

    def encode(self, text: str) -> list[int]:
        """Returns the ids of one text, with the special tokens that the model expects.

        Those are a language model's start token, or an encoder's [CLS] and [SEP]. A special token
        that is spelt out in the text is recognised. A long text is not truncated.
        """
        from loopfold.data.text.tokenizer import encoding_errors

        require(isinstance(text, str), f"encode takes one text, not a {type(text).__name__}")
        if self._causal:
            return self._causal.encode_prompt(text.replace("\r\n", "\n"), self._start)
        with encoding_errors():
            return self._backend.encode(text).ids

    def decode(self, ids: Sequence[int] | Tensor) -> str:
        """Returns the text of one sequence, or of a batch of one, without its special tokens."""
        return self._backend.decode(sequence_ids(ids), skip_special_tokens=True)

    @property
    def size(self) -> int:
        """The number of tokens."""
        return self._backend.get_vocab_size()

    def __repr__(self) -> str:
        return f"ModelTokenizer({type(self._backend.model).__name__}, size={self.size:,})"


def sequence_ids(ids: Sequence[int] | Tensor) -> list[int]:
    """Returns the ids of one sequence, or of a batch of one, as a list."""
    row = torch.atleast_1d(torch.as_tensor(ids).squeeze())
    require(row.ndim == 1, "decode takes the ids of one sequence; decode a batch row by row")
    tokens = row.tolist()
    require(all(type(n) is int and n >= 0 for n in tokens), "ids must be integers from 0 up")
    return tokens


# A model does not hold its own, since decoding takes any new attribute for a change of the model.
_kept_tokenizer = functools.lru_cache(4)(ModelTokenizer)
