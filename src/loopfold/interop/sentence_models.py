"""Reads and writes the files that sentence-transformers adds to an encoder's checkpoint.

They give an embedder its pooling, the layers after that and its prompts, and a cross-encoder its
activation.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from loopfold.config.encoder import EncoderConfig, Head, NamedPrompt, SummaryLayer
from loopfold.errors import require
from loopfold.files import read_json
from loopfold.interop.foreign_config import (
    ForeignConfig,
    Keys,
    read_foreign,
    warn_of_ignored,
    write_foreign,
)
from loopfold.interop.tokenizers import prompt_length
from loopfold.interop.weights import WEIGHT_FILES, Weights, read_tensors
from loopfold.models.encoder import Encoder
from loopfold.models.folder import write_weights
from loopfold.models.stored import CONFIG, SENTENCE_CONFIG, SENTENCE_MODULES, WEIGHTS

LAYERS = "summary_layers."  # the prefix of our weights for the layers after the pooling
_LAYER_KINDS: dict[str, Any] = {"Dense": "dense", "LayerNorm": "norm", "Normalize": "unit"}
FILES = [SENTENCE_MODULES, SENTENCE_CONFIG, "sentence_*_config.json", f"*_Pooling/{CONFIG}"]
FILES += [f"*_{module}/{file}" for module in _LAYER_KINDS for file in (CONFIG, *WEIGHT_FILES)]

# Each pooling mode has our name for it, and the flag that older versions of sentence-transformers
# write for it. Those join several modes in this order, and the oldest know only the first four.
_MODES: dict[str, tuple[Any, str]] = {
    "cls": ("first", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("sqrt", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weighted", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
_USUAL_PROMPTS = {"query": "", "document": ""}  # which every model has
_AS_PLAIN = f"without its {SENTENCE_MODULES}, a copy of the folder loads as a plain encoder"
_SCORE_ACTIVATIONS: dict[str, Any] = {"Identity": None, "Sigmoid": "sigmoid", "Tanh": "tanh"}

_MODEL = Keys(
    honoured="prompts default_prompt_name truncate_dim activation_fn model_type similarity_fn_name",
    harmless="keep_in_fp32_modules",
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
_LAYER_ACTIVATIONS: dict[str, Any] = {
    "Identity": None,
    **{name: name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")},
}
_LAYER = Keys(
    honoured="out_features bias activation_function use_residual",
    harmless="in_features dimension",  # the weights show these
    required=dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding"),
)


class SentenceFiles:
    """Holds what the sentence-transformers files in a folder say. The folder may have none."""

    def __init__(self, folder: Path) -> None:
        path = folder / SENTENCE_MODULES
        listed = read_json(path) if path.is_file() else []
        self.steps = [module["type"].rpartition(".")[2] for module in listed]
        self.pools = "Pooling" in self.steps
        self._folders = [
            folder / Path(module.get("path", f"{number}_{step}")).name
            for number, (step, module) in enumerate(zip(self.steps, listed, strict=True))
        ]
        self.model = _MODEL.check(read_foreign(folder / SENTENCE_CONFIG), SENTENCE_CONFIG)
        path = next(folder.glob("sentence_*_config.json"), folder / "sentence_bert_config.json")
        keys = _TRANSFORMER | Keys(assumed=_EMBEDDER if self.pools else _CROSS_ENCODER)
        self.transformer = keys.check(read_foreign(path), path.name)

    def applied(
        self, encoder: EncoderConfig, given: ForeignConfig, tokenizer: str | None
    ) -> EncoderConfig:
        """Returns `encoder` with their pooling and prompts, or with their head's activation."""
        name = self.model.get("default_prompt_name")
        prompt = (name and self.model.get("prompts", {}).get(name)) or None
        if encoder.head is None and self.pools:
            return self._embedder(encoder, prompt, tokenizer)
        self._require_steps(["Transformer"] if self.steps else [], then=())
        require(
            not prompt,
            f"a default prompt is only supported for embedders; remove default_prompt_name from "
            f"{SENTENCE_CONFIG}, and put the prompt before your texts",
        )
        return replace(encoder, head=encoder.head and self._scorer(encoder.head, given))

    def layer_weights(self) -> Weights:
        """Returns the weights of an embedder's layers after its pooling, under our names."""
        weights: Weights = {}
        for number, (module, folder) in enumerate(self._layers() if self.pools else ()):
            if module != "Normalize":
                files = [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]
                require(files, f"{folder} has no {' or '.join(WEIGHT_FILES)}; restore it")
                weights |= {f"{LAYERS}{number}.{k}": w for k, w in read_tensors(files[0]).items()}
        return weights

    def _layers(self) -> list[tuple[str, Path]]:
        after = zip(self.steps[2:], self._folders[2:], strict=True)
        return [(step, folder) for step, folder in after if step != "Dropout"]

    def _require_steps(self, first: list[str], then: Collection[str]) -> None:
        for number, step in enumerate(self.steps):
            require(
                step == first[number] if number < len(first) else step in then,
                f"its module {number}, {step:.40}, is not supported there; {_AS_PLAIN}",
            )

    def _embedder(
        self, encoder: EncoderConfig, prompt: str | None, tokenizer: str | None
    ) -> EncoderConfig:
        self._require_steps(["Transformer", "Pooling"], then=[*_LAYER_KINDS, "Dropout"])
        path = self._folders[1] / CONFIG
        require(path.is_file(), f"it lacks {path.parent.name}/{CONFIG}, which says how it pools")
        pooling = read_foreign(path)
        flagged = [mode for mode, (_, flag) in _MODES.items() if pooling.pop(flag, False)]
        pooling = _POOLING.check(pooling, "pooling")
        given = pooling.get("pooling_mode") or flagged or "mean"
        modes = [given] if isinstance(given, str) else given
        for mode in modes:
            require(mode in _MODES, f"pooling_mode {mode!r:.40} is not supported; {_AS_PLAIN}")
        summary, *more = (_MODES[mode][0] for mode in modes)
        layers = [_read_layer(*module) for module in self._layers()]
        is_unit = bool(layers) and layers[-1].kind == "unit"
        pools_prompt = pooling.get("include_prompt", True)
        named = self.model.get("prompts", {}).items() - _USUAL_PROMPTS.items()
        similarity = self.model.get("similarity_fn_name", "cosine")
        return replace(
            encoder,
            summary=summary,
            more_summaries=tuple(more),
            summary_layers=tuple(layers[:-1] if is_unit else layers),
            unit_summary=is_unit,
            summary_width=self.model.get("truncate_dim"),
            text_prefix=prompt,
            prefix_tokens=0 if pools_prompt else prompt_length(tokenizer, prompt),
            pools_prompt=pools_prompt,
            prompts=tuple(NamedPrompt(name=name, text=text or "") for name, text in sorted(named)),
            similarity="dot" if similarity == "dot_product" else similarity,
        )

    def _scorer(self, head: Head, given: ForeignConfig) -> Head:
        """Adds a cross-encoder's activation, from the newest of three places that may hold it."""
        path = (
            self.model.get("activation_fn")
            or (given.get("sentence_transformers") or {}).get("activation_fn")
            or given.get("sbert_ce_default_activation_function")
        )
        if path is None and self.model.get("model_type") == "CrossEncoder":
            path = "torch.nn.Sigmoid" if head.task == "regress" else None
        name = path.rpartition(".")[2] if path and path.startswith("torch.") else path
        if head.task == "regress" and name is not None:
            known = ", ".join(_SCORE_ACTIVATIONS)
            require(
                name in _SCORE_ACTIVATIONS,
                f"activation_fn {name:.80} is not one of torch's {known}",
            )
            return replace(head, score_activation=_SCORE_ACTIVATIONS[name])
        if name not in (None, "Identity"):
            warn_of_ignored("config", f"activation_fn {name}")
        return head


def _read_layer(module: str, folder: Path) -> SummaryLayer:
    given = _LAYER.check(read_foreign(folder / CONFIG), f"module {module}")
    if module != "Dense":
        return SummaryLayer(kind=_LAYER_KINDS[module])
    require("out_features" in given, f"it lacks {folder.name}/{CONFIG}; restore it")
    path = given.get("activation_function", "torch.nn.Tanh")
    name = path.rpartition(".")[2] if path.startswith("torch.") else ""
    require(
        name in _LAYER_ACTIVATIONS,
        f"the activation {path:.80} of {folder.name} is not one of {', '.join(_LAYER_ACTIVATIONS)}",
    )
    return SummaryLayer(
        width=given["out_features"],
        bias=given.get("bias", True),
        activation=_LAYER_ACTIVATIONS[name],
        residual=given.get("use_residual", False),
    )


def write_sentence_files(model: Encoder, length: int, folder: Path) -> None:
    """Makes a checkpoint of transformers an embedder, with keys that the most versions read."""
    encoder, names = model.encoder_config, {ours: mode for mode, (ours, _) in _MODES.items()}
    modes = [names[summary] for summary in (encoder.summary, *encoder.more_summaries)]
    pooling: dict[str, Any] = {"pooling_mode": modes}
    if modes == [mode for mode in _MODES if mode in modes]:
        pooling = {_MODES[mode][1]: mode in modes for mode in (*list(_MODES)[:4], *modes)}
    if not encoder.pools_prompt:
        pooling["include_prompt"] = False
    files = {
        "sentence_bert_config.json": {"max_seq_length": length, "do_lower_case": False},
        f"1_Pooling/{CONFIG}": {"word_embedding_dimension": model.config.width, **pooling},
    }
    write_foreign(folder, files)
    steps, widths = ["Transformer", "Pooling"], encoder.summary_widths(model.config.width)
    for number, layer in enumerate(encoder.summary_layers):
        module = next(module for module, kind in _LAYER_KINDS.items() if kind == layer.kind)
        if layer.kind != "unit":
            own = folder / f"{len(steps)}_{module}"
            write_foreign(own, {CONFIG: _layer_config(layer, *widths[number : number + 2])})
            write_weights(model.summary_layers[number].state_dict(), own / WEIGHTS)
        steps.append(module)
    steps += ["Normalize"] * encoder.unit_summary
    write_modules([f"sentence_transformers.models.{step}" for step in steps], encoder, folder)


def write_modules(classes: list[str], encoder: EncoderConfig, folder: Path) -> None:
    """Writes the list of an embedder's modules, and the config with its prompts."""
    modules = []
    for number, name in enumerate(classes):
        path = f"{number}_{name.rpartition('.')[2]}" if number else ""
        modules.append({"idx": number, "name": str(number), "path": path, "type": name})
    prompts = {prompt.name: prompt.text for prompt in encoder.prompts}
    model: dict[str, Any] = {
        "model_type": "SentenceTransformer",
        "prompts": prompts,
        "similarity_fn_name": encoder.similarity,
    }
    if prefix := encoder.text_prefix:
        name = next((name for name, text in prompts.items() if text == prefix), "default")
        model |= {"prompts": prompts | {name: prefix}, "default_prompt_name": name}
    if encoder.summary_width:
        model["truncate_dim"] = encoder.summary_width
    write_foreign(folder, {SENTENCE_MODULES: modules, SENTENCE_CONFIG: model})


def _layer_config(layer: SummaryLayer, inputs: int, outputs: int) -> dict[str, Any]:
    if layer.kind == "norm":
        return {"dimension": inputs}
    names = [name for name, ours in _LAYER_ACTIVATIONS.items() if ours == layer.activation]
    require(names, f"sentence-transformers has no {layer.activation}; export with --format onnx")
    return {
        **{"in_features": inputs, "out_features": outputs, "bias": layer.bias},
        "activation_function": f"torch.nn.{names[0]}",
        **({"use_residual": True} if layer.residual else {}),
    }
