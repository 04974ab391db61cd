"""Reads and writes foreign configs: the JSON files of transformers and sentence-transformers.

No key is silently dropped. Each is honoured, known to be harmless, refused, or named in a warning.
"""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from loopfold.config.records import convert, to_plain
from loopfold.config.sampling import Generation
from loopfold.errors import require
from loopfold.files import make_folder, read_json, write_text
from loopfold.models.stored import GENERATION_CONFIG

log = logging.getLogger(__name__)

ForeignConfig = Mapping[str, Any]


class Keys(NamedTuple):
    """What we know about the keys of one kind of foreign config. `a | b` knows those of both."""

    honoured: str = ""  # names, separated by spaces
    harmless: str = ""  # likewise; these cannot change a result
    required: ForeignConfig = MappingProxyType({})  # another value is refused
    assumed: ForeignConfig = MappingProxyType({})  # another value gets a warning

    def __or__(self, other: "Keys") -> "Keys":
        return Keys(
            honoured=f"{self.honoured} {other.honoured}",
            harmless=f"{self.harmless} {other.harmless}",
            required={**self.required, **other.required},
            assumed={**self.assumed, **other.assumed},
        )

    def check(self, given: ForeignConfig, where: str) -> dict[str, Any]:
        """Refuses or warns, and returns only the honoured keys, so that no other has an effect."""
        given = _without_unset(given)
        for key, value in self.required.items():
            found = given.get(key, value)
            require(found == value, f"{key} {found!s:.40} is not supported")
        warn_of_ignored(where, *self.ignored(given))
        return {key: given[key] for key in self.honoured.split() if key in given}

    def ignored(self, given: ForeignConfig) -> list[str]:
        """Returns the keys that might change a result, and that we do not honour."""
        known = {*self.honoured.split(), *self.harmless.split(), *self.required}
        others = (key for key in _without_unset(given) if key not in known and key[:1] != "_")
        return [key for key in others if given[key] != self.assumed.get(key)]


def _without_unset(given: ForeignConfig) -> dict[str, Any]:
    return {key: value for key, value in given.items() if value not in (None, {}, [])}


def warn_of_ignored(where: str, *names: str) -> None:
    """Tells the user of keys in the file `where` that have no effect here, if there are any."""
    if names:
        log.warning(
            "loopfold does not honour %.300s in the model's %s, so results may differ from its "
            "makers'.",
            ", ".join(names),
            where,
        )


def read_foreign(path: Path) -> dict[str, Any]:
    """Returns the keys of a foreign config, or none if there is no such file."""
    given = read_json(path) if path.is_file() else {}
    require(isinstance(given, dict), f"{path} holds no settings; restore it")
    return given


def write_foreign(folder: Path, files: Mapping[str, object]) -> None:
    """Writes a JSON file for each name in `files`, which may include a subfolder."""
    for name, content in files.items():
        make_folder((folder / name).parent)
        write_text(folder / name, json.dumps(content, indent=2) + "\n")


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
# The keys of generation_config.json, which older versions of transformers wrote into config.json.
GENERATION = Keys(
    honoured="eos_token_id do_sample temperature top_k top_p repetition_penalty max_new_tokens",
    harmless="transformers_version bos_token_id pad_token_id use_cache cache_implementation "
    "max_length output_scores output_attentions output_hidden_states return_dict_in_generate",
    assumed={
        **dict.fromkeys(["temperature", "top_p", "typical_p", "repetition_penalty"], 1),
        **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], 1),
        **dict.fromkeys(["min_length", "no_repeat_ngram_size", "diversity_penalty"], 0),
        **dict.fromkeys(["do_sample", "early_stopping", "remove_invalid_values"], False),
        **{"top_k": 50, "length_penalty": 1, "encoder_no_repeat_ngram_size": 0},
    },
)
_ACTIVATIONS = {
    **{name: name for name in ("gelu", "relu", "silu")},
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh"),
    "swish": "silu",
}


def our_activation(name: object) -> Any:
    """Returns our name for one of transformers' activations."""
    name = str(name)
    require(name in _ACTIVATIONS, f"the activation {name} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def their_activation(name: str) -> str:
    """Returns transformers' name for one of our activations."""
    return "gelu_pytorch_tanh" if name == "gelu_tanh" else name


def require_architecture(theirs: ForeignConfig, ending: str) -> None:
    """Refuses a checkpoint whose class has another head than the one that `ending` names."""
    name = (theirs.get("architectures") or [ending])[0]
    require(name.endswith(ending), f"{name} is not supported; its name must end in {ending}")


def generation_fields(theirs: ForeignConfig, folder: Path) -> dict[str, Any]:
    """Returns the fields of a `ModelConfig` that say how a language model samples and stops."""
    generation = read_generation(folder, theirs)
    given = generation.get("eos_token_id", theirs.get("eos_token_id"))
    ids = () if given is None else convert(tuple[int, ...], given, "eos_token_id")
    ends = tuple(token for token in ids if 0 <= token < theirs["vocab_size"])
    return {
        "end_token": ends[0] if ends else None,
        "stop_tokens": ends[1:],
        "generation": our_generation(generation),
    }


def read_generation(folder: Path, config: ForeignConfig) -> dict[str, Any]:
    """Returns the honoured keys of generation_config.json, or without one those of `config`.

    The file's ignored keys are kept as JSON under "others", so that an export can pass them on.
    """
    if not (folder / GENERATION_CONFIG).is_file():
        return {k: config[k] for k in GENERATION.honoured.split() if config.get(k) is not None}
    given = read_foreign(folder / GENERATION_CONFIG)
    theirs = GENERATION.check(given, GENERATION_CONFIG)
    if others := {name: given[name] for name in GENERATION.ignored(given)}:
        theirs["others"] = json.dumps(others)
    return theirs


def our_generation(theirs: ForeignConfig) -> Generation | None:
    """Translates a generation config. As in transformers, only `do_sample` turns sampling on."""
    ours = {name: theirs.get(name) for name in ("max_new_tokens", "repetition_penalty", "others")}
    if theirs.get("do_sample"):
        ours["temperature"] = theirs.get("temperature", 1.0)
        ours["top_k"] = max(0, theirs.get("top_k", GENERATION.assumed["top_k"])) or None
        ours["top_p"] = theirs.get("top_p")
    elif theirs.keys() - {"eos_token_id"}:
        ours["temperature"] = 0.0
    generation = Generation(**ours)
    return None if generation == Generation() else generation


def their_generation(generation: Generation | None) -> dict[str, Any]:
    """Returns the keys of the generation_config.json that samples as `generation` does."""
    ours = to_plain(generation or Generation())
    theirs = {name: value for name, value in ours.items() if value is not None}
    theirs |= json.loads(theirs.pop("others", "{}"))
    if theirs.get("temperature"):
        return {"do_sample": True, "top_k": 0} | theirs
    kept = {key: theirs[key] for key in sorted(theirs.keys() - {"temperature", "top_k", "top_p"})}
    return kept | ({"do_sample": False} if "temperature" in theirs else {})
