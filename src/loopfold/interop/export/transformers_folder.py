"""A language model as a folder for transformers, and back. Neither way needs transformers."""

import json
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from loopfold.chat_template import PLAIN, ChatTemplate
from loopfold.config.model import ModelConfig
from loopfold.config.records import from_plain, to_plain
from loopfold.files import FORMAT_VERSION, read_json, versioned, write_text
from loopfold.interop import foreign_config as generation_config
from loopfold.interop.export.sentence_pieces import piece_settings, sentencepiece_of
from loopfold.interop.foreign_config import Settings
from loopfold.models.folder import write_weights
from loopfold.models.language import LanguageModel
from loopfold.models.stored import (
    CONFIG,
    GENERATION_CONFIG,
    SENTENCEPIECE,
    TOKENIZER,
    WEIGHTS,
    stored_tokenizer,
)

TYPES = ("loopfold",)
CODE = "modeling_loopfold"
PREFIX = "model."

_CODE = '''"""Lets transformers find this model's classes. It needs loopfold to be installed."""

import loopfold


class LoopfoldConfig(loopfold.TransformersConfig):
    pass


class LoopfoldForCausalLM(loopfold.TransformersModel):
    config_class = LoopfoldConfig
'''


def is_export(folder: Path) -> bool:
    """Whether we wrote the folder. One that transformers saved again may hold new weights."""
    whole = all((folder / name).is_file() for name in (CONFIG, f"{CODE}.py"))
    return whole and "transformers_version" not in read_json(folder / CONFIG)


def write_folder(model: LanguageModel, folder: Path) -> None:
    config = model.config
    settings = {
        "model_type": TYPES[0],
        "architectures": ["LoopfoldForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{CODE}.LoopfoldConfig",
            "AutoModelForCausalLM": f"{CODE}.LoopfoldForCausalLM",
        },
        "dtype": "float32",
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "max_position_embeddings": config.context,
        "loopfold": {"format_version": FORMAT_VERSION, **to_plain(config)},
    }
    write_text(folder / f"{CODE}.py", _CODE)
    write_for_transformers(model, settings, model.state_dict(prefix=PREFIX), folder)


def write_for_transformers(
    model: LanguageModel, settings: Settings, weights: dict[str, Tensor], folder: Path
) -> None:
    """With the model's special tokens, its tokenizer and its chat template."""
    config = model.config
    ends = [token for token in (config.end_token, *config.stop_tokens) if token is not None]
    tokens = {
        "bos_token_id": config.start_token,
        "eos_token_id": ends or None,
        "pad_token_id": config.end_token,
    }
    files: dict[str, object] = {CONFIG: {**settings, **tokens}}
    files[GENERATION_CONFIG] = tokens | generation_config.their(config.generation)
    if model.tokenizer_json is not None:
        files |= _tokenizer_files(json.loads(model.tokenizer_json), config, model.chat_template)
    if (pieces := sentencepiece_of(model)) is not None:
        (folder / SENTENCEPIECE).write_bytes(pieces)
    write_weights(weights, folder / WEIGHTS)
    for name, content in files.items():
        write_text(folder / name, json.dumps(content, indent=2) + "\n")


def _tokenizer_files(
    tokenizer: dict, config: ModelConfig, template: ChatTemplate | None
) -> dict[str, object]:
    if config.start_token is None:  # a borrowed tokenizer may add tokens that the model never saw
        tokenizer["post_processor"] = None
    added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens", ())}
    bos = config.start_token if config.prefix_token is None else config.prefix_token
    roles = {"bos": bos, "eos": config.end_token, "pad": config.end_token}
    if template and template.source == PLAIN and config.start_token in added:
        template = template._replace(
            source="{{ bos_token }}" + PLAIN, bos_token=added[config.start_token]
        )
    sources = template.source + template.tool_source if template else ""
    # A template must not be given a token that it lacked in training.
    roles = {role: id_ for role, id_ in roles.items() if f"{role}_token" not in sources}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": config.context,
        "padding_side": "left",
        **({"add_bos_token": False} if config.start_token is None else {}),  # for llama.cpp
        **piece_settings(tokenizer),
        **{f"{role}_token": added[id_] for role, id_ in roles.items() if id_ in added},
        **(template.as_settings() if template else {}),
    }
    return {TOKENIZER: tokenizer, "tokenizer_config.json": settings}


def read_config(given: Settings, folder: Path) -> tuple[ModelConfig, str | None]:
    config = own_config(given, folder)
    edited = generation_config.ours(generation_config.read_file(folder, {}))
    if generation_config.their(edited) != generation_config.their(config.generation):
        config = replace(config, generation=edited)
    return config, stored_tokenizer(folder)


def own_config(given: Settings, folder: Path) -> ModelConfig:
    return from_plain(ModelConfig, versioned(given.get("loopfold"), folder / CONFIG))


def read_weights(
    tensors: dict[str, Tensor], given: Settings, config: ModelConfig, name: object
) -> dict[str, Tensor]:
    return {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()}
