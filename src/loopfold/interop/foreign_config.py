"""A foreign settings file. Each key is honoured, known to be harmless, or named to the user.

transformers' generation_config.json, as our `Generation` and back.
"""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from loopfold.config.records import to_plain
from loopfold.config.sampling import Generation
from loopfold.errors import require
from loopfold.files import read_json
from loopfold.models.stored import GENERATION_CONFIG

log = logging.getLogger(__name__)


Settings = Mapping[str, Any]


class Keys(NamedTuple):
    """What we know of a file's keys. The first two fields are names, parted by spaces."""

    honoured: str = ""
    harmless: str = ""
    required: Settings = MappingProxyType({})  # another value is refused
    assumed: Settings = MappingProxyType({})  # another value gets a warning, as an unknown key does

    def plus(self, other: "Keys") -> "Keys":
        return Keys(
            honoured=f"{self.honoured} {other.honoured}",
            harmless=f"{self.harmless} {other.harmless}",
            required={**self.required, **other.required},
            assumed={**self.assumed, **other.assumed},
        )

    def check(self, given: Settings, where: str) -> dict[str, Any]:
        """Returns the honoured settings, so that no other can have an effect. Null means unset."""
        given = _set(given)
        for key, plain in self.required.items():
            require(
                given.get(key, plain) == plain, f"{key} {given.get(key)!s:.40} is not supported"
            )
        warn_of_ignored(where, *self.ignored(given))
        return {key: given[key] for key in self.honoured.split() if key in given}

    def ignored(self, given: Settings) -> list[str]:
        """Returns the keys that might change a result, and that we do not honour."""
        known = {*self.honoured.split(), *self.harmless.split(), *self.required}
        others = (key for key in _set(given) if key not in known and not key.startswith("_"))
        return [key for key in others if given[key] != self.assumed.get(key)]


def _set(given: Settings) -> dict[str, Any]:
    return {key: value for key, value in given.items() if value not in (None, {}, [])}


def warn_of_ignored(where: str, *names: str) -> None:
    if names:
        log.warning(
            "loopfold does not honour %.300s in the model's %s, so results may differ from its "
            "makers'.",
            ", ".join(names),
            where,
        )


def read_settings(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    settings = read_json(path) if path.is_file() else {}
    require(isinstance(settings, dict), f"{path} holds no settings; restore it")
    return settings


# Keys that transformers may write into the config.json of any model.
ANY_MODEL = Keys(
    honoured="model_type architectures vocab_size max_position_embeddings tie_word_embeddings",
    harmless="transformers_version transformers.js_config name_or_path dtype torch_dtype use_cache "
    "use_bfloat16 initializer_range return_dict output_attentions output_hidden_states output_past "
    "torchscript gradient_checkpointing chunk_size_feed_forward finetuning_task "
    "task_specific_params tf_legacy_loss tokenizer_class attn_implementation id2label label2id "
    "num_labels pad_token_id bos_token_id eos_token_id eos_token_ids sep_token_id unk_token_id",
    required={"is_encoder_decoder": False, "add_cross_attention": False},
    assumed={"tie_encoder_decoder": False},
)

# Those of generation_config.json, which older versions wrote into config.json.
GENERATION = Keys(
    honoured="eos_token_id do_sample temperature top_k top_p repetition_penalty max_new_tokens",
    harmless="transformers_version bos_token_id pad_token_id use_cache cache_implementation "
    "max_length output_scores output_attentions output_hidden_states "
    "return_dict_in_generate",
    assumed={
        **dict.fromkeys(["temperature", "top_p", "typical_p", "repetition_penalty"], 1),
        **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], 1),
        **dict.fromkeys(["min_length", "no_repeat_ngram_size", "diversity_penalty"], 0),
        **dict.fromkeys(["do_sample", "early_stopping", "remove_invalid_values"], False),
        **{"top_k": 50, "length_penalty": 1, "encoder_no_repeat_ngram_size": 0},
    },
)


THEIR_TOP_K = 50  # when they sample, and the file names none


def read_file(folder: Path, config: Settings) -> dict[str, Any]:
    """Returns the honoured settings, and any `others`. An older model has them in its config."""
    if (folder / GENERATION_CONFIG).is_file():
        given = read_settings(folder / GENERATION_CONFIG)
        others = {name: given[name] for name in GENERATION.ignored(given)}
        return GENERATION.check(given, GENERATION_CONFIG) | (
            {"others": json.dumps(others)} if others else {}
        )
    return {key: config[key] for key in GENERATION.honoured.split() if config.get(key) is not None}


def ours(theirs: Settings) -> Generation | None:
    """Unless `do_sample` is true, transformers ignores the settings of a draw, and so do we."""
    settings = {
        name: theirs.get(name) for name in ("max_new_tokens", "repetition_penalty", "others")
    }
    if theirs.get("do_sample"):
        settings["temperature"] = theirs.get("temperature", 1.0)
        settings["top_k"] = max(0, theirs.get("top_k", THEIR_TOP_K)) or None
        settings["top_p"] = theirs.get("top_p")
    elif theirs.keys() - {"eos_token_id"}:
        settings["temperature"] = 0.0
    generation = Generation(**settings)
    return None if generation == Generation() else generation


def their(generation: Generation | None) -> dict[str, Any]:
    own = to_plain(generation or Generation())
    settings = {name: value for name, value in own.items() if value is not None}
    settings |= json.loads(settings.pop("others", "{}"))
    if settings.get("temperature"):
        return {"do_sample": True, "top_k": 0} | settings
    kept = {name: settings[name] for name in settings.keys() - {"temperature", "top_k", "top_p"}}
    return dict(sorted(kept.items())) | ({"do_sample": False} if "temperature" in settings else {})
