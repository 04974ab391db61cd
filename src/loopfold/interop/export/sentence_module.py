"""Lets sentence-transformers run any of our embedders, folded or not."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from sentence_transformers.base.modules import InputModule

from loopfold.config.options import ModelSource
from loopfold.config.records import convert
from loopfold.data.text.tokenizer import read_backend
from loopfold.errors import require
from loopfold.interop.load import open_model
from loopfold.interop.tokenizers import prompt_length, self_contained
from loopfold.models.encoder import Encoder
from loopfold.models.folder import replace_model
from loopfold.models.stored import SENTENCE_CONFIG, TOKENIZER


class SentenceModule(InputModule):
    """A module of sentence-transformers that runs a loopfold embedder.

    It tokenises and pools by itself, so it is the only module that a model needs:
    `SentenceTransformer(modules=[loopfold.SentenceModule("folder")])`.

    Args:
        model: The folder or hub name of an encoder that has no head for a task.
    """

    def __init__(self, model: str | os.PathLike[str]) -> None:
        super().__init__()
        self.encoder = encoder = open_model(convert(ModelSource, model, "model"), Encoder)
        require(
            encoder.encoder_config.task_head() is None, f"{model} has a task, so it is no embedder"
        )
        require(encoder.tokenizer_json, f"{model} has no {TOKENIZER}; put its tokenizer there")
        self._tokenizer_json = encoder.tokenizer_json or ""
        self._prompt_lengths: dict[str, int] = {}  # of prompts that the pooling leaves out
        self.max_seq_length = encoder.encoder_config.max_length or encoder.config.context

    @property
    def max_seq_length(self) -> int:
        """The number of tokens at which a text is truncated."""
        return self._length

    @max_seq_length.setter
    def max_seq_length(self, length: int) -> None:
        self._length = length
        self.tokenizer = read_backend(self_contained(self._tokenizer_json, length), TOKENIZER)

    def preprocess(
        self, inputs: Sequence[Any], prompt: str | None = None, **_: Any
    ) -> dict[str, Any]:
        encodings = self.tokenizer.encode_batch([(prompt or "") + text.strip() for text in inputs])
        if (
            prompt
            and not self.encoder.encoder_config.pools_prompt
            and prompt not in self._prompt_lengths
        ):
            self._prompt_lengths[prompt] = prompt_length(self._tokenizer_json, prompt)
        return {
            "prompt_length": self._prompt_lengths.get(prompt or "", 0),
            "input_ids": torch.tensor([one.ids for one in encodings]),
            "attention_mask": torch.tensor([one.attention_mask for one in encodings]),
        }

    def forward(self, features: dict[str, Any], **_: Any) -> dict[str, Any]:
        ids, mask = features["input_ids"], features["attention_mask"]
        out = self.encoder.encode(ids, mask, prefix_tokens=features.get("prompt_length", 0))
        return features | {"sentence_embedding": out.pooled}

    def get_embedding_dimension(self) -> int:
        encoder = self.encoder.encoder_config
        return encoder.summary_width or encoder.summary_widths(self.encoder.config.width)[-1]

    def save(self, output_path: str, *_: Any, **__: Any) -> None:
        # sentence-transformers has just written its config there.
        replace_model(self.encoder, Path(output_path), kept=[SENTENCE_CONFIG])

    @classmethod
    def load(cls, model_name_or_path: str, subfolder: str = "", *_: Any, **__: Any) -> Self:
        return cls(Path(model_name_or_path) / subfolder)
