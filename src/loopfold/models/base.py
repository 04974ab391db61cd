"""What every model has."""

from typing import ClassVar

import torch
from torch import nn

from loopfold.chat_template import ChatTemplate
from loopfold.config.model import ModelConfig
from loopfold.nn.trunk import Trunk


class Model(nn.Module):
    """An input map, the trunk and a head."""

    kind: ClassVar[str]  # its name in `registry.MODELS`, and in config.json
    config: ModelConfig
    trunk: Trunk
    tokenizer_json: str | None = None  # travels with the model through load and save
    chat_template: ChatTemplate | None = None  # likewise
    sentencepiece: bytes | None = None  # likewise: the tokenizer.model that llama.cpp reads

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
