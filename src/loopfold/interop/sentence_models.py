"""What sentence-transformers adds to a checkpoint: pooling, a length, a prompt or an activation."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from loopfold.config.encoder import EncoderConfig, Head
from loopfold.errors import require
from loopfold.files import make_folder, read_json, write_text
from loopfold.interop.settings import Keys, Settings, read_settings, warn_of_ignored
from loopfold.models.folder import CONFIG

MODULES, MODEL = "modules.json", "config_sentence_transformers.json"
FILES = [MODULES, MODEL, "sentence_*_config.json", f"*_Pooling/{CONFIG}", f"*_Normalize/{CONFIG}"]

_SUMMARIES = {"cls": "first", "mean": "mean", "max": "max", "mean_sqrt_len_tokens": "sqrt"}
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ACTIVATIONS = {"Identity": None, "Sigmoid": "sigmoid", "Tanh": "tanh"}

_MODEL = Keys(
    honoured="prompts default_prompt_name truncate_dim activation_fn model_type",
    harmless="similarity_fn_name keep_in_fp32_modules",
)
_EMBEDDER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
_CROSS_ENCODER = {
    "transformer_task": "sequence-classification",
    "module_output_name": "scores",
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
}
_TRANSFORMER = Keys(honoured="max_seq_length do_lower_case", harmless="unpad_inputs")
_POOLING = Keys(
    honoured="pooling_mode include_prompt", harmless="embedding_dimension word_embedding_dimension"
)
_NORMALIZE = Keys(
    assumed=dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")
)


class SentenceFiles:
    """Those of a folder. For a plain checkpoint they are empty."""

    def __init__(self, folder: Path) -> None:
        listed = read_json(folder / MODULES) if (folder / MODULES).is_file() else []
        self.steps = [module["type"].rpartition(".")[2] for module in listed]
        self.pools = "Pooling" in self.steps
        self._configs = {
            step: folder / Path(module.get("path", f"{number}_{step}")).name / CONFIG
            for number, (step, module) in enumerate(zip(self.steps, listed, strict=True))
        }
        self.model = _MODEL.check(read_settings(folder / MODEL), MODEL)
        path = next(folder.glob("sentence_*_config.json"), folder / "sentence_bert_config.json")
        keys = _TRANSFORMER.plus(Keys(assumed=_EMBEDDER if self.pools else _CROSS_ENCODER))
        self.transformer = keys.check(read_settings(path), path.name)

    def applied(self, encoder: EncoderConfig, given: Settings) -> EncoderConfig:
        """`given` is the checkpoint's config.json."""
        name = self.model.get("default_prompt_name")
        prompt = (name and self.model.get("prompts", {}).get(name)) or None
        if encoder.head is None and self.pools:
            return self._embedder(encoder, prompt)
        ignored = [step for step in self.steps if step != "Transformer"]
        warn_of_ignored(MODULES, *(f"the module {step}" for step in ignored))
        warn_of_ignored(MODEL, *["default_prompt_name"] if prompt else [])
        return replace(encoder, head=encoder.head and self._scorer(encoder.head, given))

    def _embedder(self, encoder: EncoderConfig, prompt: str | None) -> EncoderConfig:
        path = self._configs["Pooling"]
        require(path.is_file(), f"it lacks {path.parent.name}/{CONFIG}, which says how it pools")
        pooling = _POOLING.check(_with_one_mode(read_settings(path)), "pooling")
        mode = "+".join(pooling["pooling_mode"])
        if mode not in _SUMMARIES:
            warn_of_ignored("pooling", f"pooling_mode {mode}")
        if prompt and not pooling.get("include_prompt", True):
            warn_of_ignored("pooling", "include_prompt")
        others = [s for s in self.steps if s not in ("Transformer", "Pooling", "Normalize")]
        warn_of_ignored(MODULES, *(f"the module {step}" for step in others))
        if "Normalize" in self.steps:
            _NORMALIZE.check(read_settings(self._configs["Normalize"]), "module Normalize")
        summary: Any = _SUMMARIES.get(mode, "first")
        return replace(
            encoder,
            summary=summary,
            unit_summary="Normalize" in self.steps,
            summary_width=self.model.get("truncate_dim"),
            text_prefix=prompt,
        )

    def _scorer(self, head: Head, given: Settings) -> Head:
        """A cross-encoder's activation may be stored in three places, of which the newest wins."""
        path = (
            self.model.get("activation_fn")
            or (given.get("sentence_transformers") or {}).get("activation_fn")
            or given.get("sbert_ce_default_activation_function")
        )
        if path is None and self.model.get("model_type") == "CrossEncoder":
            path = "torch.nn.Sigmoid" if head.task == "regress" else None
        name = path.rpartition(".")[2] if path and path.startswith("torch.") else path
        if name in _ACTIVATIONS and head.task == "regress":
            activation: Any = _ACTIVATIONS[name]
            return replace(head, score_activation=activation)
        if name not in (None, "Identity"):
            warn_of_ignored("settings", f"activation_fn {name}")
        return head


def write_sentence_files(encoder: EncoderConfig, width: int, length: int, folder: Path) -> None:
    """Beside a checkpoint of transformers, under the names that every version reads."""
    mode = next(name for name, summary in _SUMMARIES.items() if summary == encoder.summary)
    flags = {new: old for old, new in _OLD_MODES.items()}
    steps = ["Transformer", "Pooling", *(["Normalize"] if encoder.unit_summary else [])]
    pooling = {f"pooling_mode_{flags.get(name, name)}": name == mode for name in _SUMMARIES}
    files = {
        "sentence_bert_config.json": {"max_seq_length": length, "do_lower_case": False},
        f"1_Pooling/{CONFIG}": {"word_embedding_dimension": width, **pooling},
    }
    write_modules(
        [f"sentence_transformers.models.{step}" for step in steps], encoder, files, folder
    )


def write_modules(classes: list[str], encoder: EncoderConfig, more: Settings, folder: Path) -> None:
    """`more` has other files, by name."""
    modules = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{name.rpartition('.')[2]}" if n else "",
            "type": name,
        }
        for n, name in enumerate(classes)
    ]
    model: dict[str, Any] = {"model_type": "SentenceTransformer"}
    if encoder.text_prefix:
        model |= {"prompts": {"default": encoder.text_prefix}, "default_prompt_name": "default"}
    if encoder.summary_width:
        model["truncate_dim"] = encoder.summary_width
    for name, content in {MODULES: modules, MODEL: model, **more}.items():
        make_folder((folder / name).parent)
        write_text(folder / name, json.dumps(content, indent=2) + "\n")


def _with_one_mode(pooling: Settings) -> Settings:
    """With `pooling_mode` as a list. Older versions wrote a flag for each mode."""
    flags = [key for key in pooling if key.startswith("pooling_mode_")]
    names = (flag.removeprefix("pooling_mode_") for flag in flags if pooling[flag])
    modes = pooling.get("pooling_mode") or [_OLD_MODES.get(name, name) for name in names] or "mean"
    rest = {key: value for key, value in pooling.items() if key not in flags}
    return rest | {"pooling_mode": [modes] if isinstance(modes, str) else modes}
