"""The classes with which transformers runs an exported language model."""

from dataclasses import fields
from inspect import signature
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.schedule import LoopsOrAuto, depth_of
from loopfold.decoding.native_step import NativeCache
from loopfold.errors import LoopfoldError, require, require_extra, suggest
from loopfold.interop.export.transformers_folder import MODEL_TYPE, own_config
from loopfold.models.language import LanguageModel

require_extra("transformers", "this class", "transformers")

from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel  # noqa: E402
from transformers.modeling_outputs import CausalLMOutputWithPast  # noqa: E402

# The name of the output's cache field depends on the version of transformers.
_OUTPUT_FIELDS = {field.name for field in fields(CausalLMOutputWithPast)}
_CACHE = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"

# Arguments that transformers' generate and Trainer, tokenizers or PEFT pass to any model.
_HARMLESS = ("cache_position", "num_items_in_batch", "token_type_ids")
_UNSUPPORTED = ("inputs_embeds", "output_attentions", "output_hidden_states")


class _Cache(NativeCache):
    """Our cache, with the methods that transformers' `generate` calls."""

    is_compileable = False
    columns = 0  # the sequence length so far, padding included

    def get_seq_length(self, layer: int = 0) -> int:
        return self.columns

    def reorder_cache(self, indices: Tensor) -> None:
        vars(self).update(vars(self.selected(indices)))


class TransformersConfig(PreTrainedConfig):
    """The config of a folder that `export` wrote for transformers. It holds a `ModelConfig`."""

    model_type = MODEL_TYPE


class TransformersModel(PreTrainedModel, GenerationMixin):
    """A `LanguageModel` as a causal model of transformers, for its `generate`, `Trainer` and PEFT.

    Get one from a folder that `export` wrote for transformers, with
    `AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)`.
    """

    config_class = TransformersConfig
    base_model_prefix = "model"
    accepts_loss_kwargs = False  # or Trainer would not divide by its accumulation steps
    _is_stateful = True  # a fold's cache cannot be wound back, as assisted generation would

    def __init__(self, config: TransformersConfig) -> None:
        super().__init__(config)
        folder = Path(config.name_or_path or "")
        self.model = LanguageModel(own_config(vars(config), folder))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Does nothing, because our modules initialise themselves."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def get_input_embeddings(self) -> nn.Module:
        return self.model.input.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        loops: LoopsOrAuto = None,
        threshold: float | None = None,
        position_ids: Tensor | None = None,
        return_dict: bool | None = None,
        **unused: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """Takes transformers' usual arguments, and `LanguageModel`'s `loops` and `threshold`."""
        _require_harmless(unused)
        if position_ids is not None:
            _require_consecutive(position_ids, attention_mask)
        cache = past_key_values if cache is None else cache
        require(
            cache is None or isinstance(cache, _Cache),
            "this model has a cache of its own kind; pass the one that it returned, or none",
        )
        if cache is None and use_cache and not self.training:
            cache = _Cache()
        model, depth = self.model, depth_of(self.model.config, loops, threshold)
        hidden, aux_loss = model.hidden(input_ids, attention_mask, depth, cache)
        if cache is not None:
            cache.columns += input_ids.shape[1]
        outputs: dict[str, Any] = {"logits": model.logits(hidden[:, -logits_to_keep:], cache)}
        if labels is not None:
            logits, targets = outputs["logits"][:, :-1].flatten(0, 1), labels[:, 1:].flatten()
            outputs["loss"] = F.cross_entropy(logits.float(), targets) + aux_loss
        output = CausalLMOutputWithPast(**outputs, **{_CACHE: cache})
        return output.to_tuple() if return_dict is False else output


def _require_harmless(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name in _UNSUPPORTED:
            require(value is None or value is False, f"this model does not support {name}")
        elif name not in _HARMLESS:
            known = list(signature(TransformersModel.forward).parameters)[1:-1]
            raise LoopfoldError(f"unknown argument {name!r}; {suggest(name, known)}")


def _require_consecutive(positions: Tensor, mask: Tensor | None) -> None:
    """Refuses packed sequences, since the model numbers the real tokens itself."""
    real = torch.ones_like(positions) if mask is None else mask[:, -positions.shape[1] :]
    for row, kept in zip(positions.expand_as(real), real.bool(), strict=True):
        require(
            (row[kept].diff() == 1).all(),
            "position_ids must count the real tokens one by one; packing is not supported",
        )
