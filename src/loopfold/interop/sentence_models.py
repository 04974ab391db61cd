"""What sentence-transformers adds to a checkpoint: pooling, a length, a prompt or an activation.

The modules that follow an embedder's pooling in sentence-transformers, to and from ours.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from loopfold.config.encoder import EncoderConfig, Head, NamedPrompt, SummaryLayer
from loopfold.errors import require
from loopfold.files import make_folder, read_json, write_text
from loopfold.interop.foreign_config import Keys, Settings, read_settings, warn_of_ignored
from loopfold.interop.weights import read_tensors
from loopfold.models.encoder import Encoder
from loopfold.models.folder import write_weights
from loopfold.models.stored import CONFIG, TOKENIZER, WEIGHTS

LAYERS = "summary_layers."  # our names for their weights begin so
KINDS: dict[str, Any] = {"Dense": "dense", "LayerNorm": "norm", "Normalize": "unit"}
_WEIGHT_FILES = WEIGHTS, "pytorch_model.bin"
_LAYER_FILES = [f"*_{module}/{file}" for module in KINDS for file in (CONFIG, *_WEIGHT_FILES)]

_LAYER_ACTIVATIONS: dict[str, Any] = {
    "Identity": None,
    **{name: name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")},
}
_KEYS = Keys(
    honoured="out_features bias activation_function use_residual",
    harmless="in_features dimension",  # the weights show these
    required=dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding"),
)


def read_layer(module: str, folder: Path) -> SummaryLayer:
    given = _KEYS.check(read_settings(folder / CONFIG), f"module {module}")
    if module != "Dense":
        return SummaryLayer(kind=KINDS[module])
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


def read_weights(modules: Sequence[tuple[str, Path]]) -> dict[str, Tensor]:
    """`modules` has the class and the folder of each."""
    weights: dict[str, Tensor] = {}
    for number, (module, folder) in enumerate(modules):
        if module != "Normalize":
            files = [folder / name for name in _WEIGHT_FILES if (folder / name).is_file()]
            require(files, f"{folder} has no {' or '.join(_WEIGHT_FILES)}; restore it")
            weights |= {f"{LAYERS}{number}.{k}": w for k, w in read_tensors(files[0]).items()}
    return weights


def write_layers(model: Encoder, folder: Path, first: int) -> list[str]:
    """Writes their folders, which are numbered from `first`, and returns their classes."""
    encoder, modules = model.settings, []
    widths = encoder.summary_widths(model.config.width)
    for number, layer in enumerate(encoder.summary_layers):
        modules.append(next(module for module, kind in KINDS.items() if kind == layer.kind))
        if layer.kind != "unit":
            make_folder(own := folder / f"{first + number}_{modules[-1]}")
            settings = _settings(layer, *widths[number : number + 2])
            write_text(own / CONFIG, json.dumps(settings, indent=2) + "\n")
            write_weights(model.summary_layers[number].state_dict(), own / WEIGHTS)
    return modules + ["Normalize"] * encoder.unit_summary


def _settings(layer: SummaryLayer, inputs: int, outputs: int) -> dict[str, Any]:
    if layer.kind == "norm":
        return {"dimension": inputs}
    names = [name for name, ours in _LAYER_ACTIVATIONS.items() if ours == layer.activation]
    require(names, f"sentence-transformers has no {layer.activation}; export with --format onnx")
    return {
        **{"in_features": inputs, "out_features": outputs, "bias": layer.bias},
        "activation_function": f"torch.nn.{names[0]}",
        **({"use_residual": True} if layer.residual else {}),
    }


MODULES, MODEL = "modules.json", "config_sentence_transformers.json"
FILES = [MODULES, MODEL, "sentence_*_config.json", f"*_Pooling/{CONFIG}", *_LAYER_FILES]

_SUMMARIES: dict[str, Any] = {
    **{"cls": "first", "max": "max", "mean": "mean", "mean_sqrt_len_tokens": "sqrt"},
    **{"weightedmean": "weighted", "lasttoken": "last"},
}
# Older versions have a flag for each mode, and join the modes in this order.
_FLAGS = {
    **{"cls": "pooling_mode_cls_token", "max": "pooling_mode_max_tokens"},
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    **{"weightedmean": "pooling_mode_weightedmean_tokens", "lasttoken": "pooling_mode_lasttoken"},
}
_FIRST_FLAGS = list(_FLAGS)[:4]  # which the oldest versions know
_USUAL_PROMPTS = {"query": "", "document": ""}  # which every model has
_AS_PLAIN = f"without its {MODULES}, a copy of the folder loads as a plain encoder"
_ACTIVATIONS = {"Identity": None, "Sigmoid": "sigmoid", "Tanh": "tanh"}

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


class SentenceFiles:
    """Those of a folder. For a plain checkpoint they are empty."""

    def __init__(self, folder: Path) -> None:
        listed = read_json(folder / MODULES) if (folder / MODULES).is_file() else []
        self.steps = [module["type"].rpartition(".")[2] for module in listed]
        self.pools = "Pooling" in self.steps
        self._folders = [
            folder / Path(module.get("path", f"{number}_{step}")).name
            for number, (step, module) in enumerate(zip(self.steps, listed, strict=True))
        ]
        self.model = _MODEL.check(read_settings(folder / MODEL), MODEL)
        path = next(folder.glob("sentence_*_config.json"), folder / "sentence_bert_config.json")
        keys = _TRANSFORMER.plus(Keys(assumed=_EMBEDDER if self.pools else _CROSS_ENCODER))
        self.transformer = keys.check(read_settings(path), path.name)

    def applied(
        self, encoder: EncoderConfig, given: Settings, tokenizer: str | None
    ) -> EncoderConfig:
        """`given` is the checkpoint's config.json, and `tokenizer` its tokenizer.json."""
        name = self.model.get("default_prompt_name")
        prompt = (name and self.model.get("prompts", {}).get(name)) or None
        if encoder.head is None and self.pools:
            return self._embedder(encoder, prompt, tokenizer)
        self._require_steps(["Transformer"] if self.steps else [], then=())
        require(
            not prompt,
            f"a default prompt is only supported for embedders; remove default_prompt_name from "
            f"{MODEL}, and put the prompt before your texts",
        )
        return replace(encoder, head=encoder.head and self._scorer(encoder.head, given))

    def weights(self) -> dict[str, Tensor]:
        """Those of an embedder's layers after its pooling."""
        return read_weights(self._layers()) if self.pools else {}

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
        self._require_steps(["Transformer", "Pooling"], then=[*KINDS, "Dropout"])
        path = self._folders[1] / CONFIG
        require(path.is_file(), f"it lacks {path.parent.name}/{CONFIG}, which says how it pools")
        pooling = _POOLING.check(_with_modes(read_settings(path)), "pooling")
        for mode in pooling["pooling_mode"]:
            require(mode in _SUMMARIES, f"pooling_mode {mode!r:.40} is not supported; {_AS_PLAIN}")
        summary, *more = (_SUMMARIES[mode] for mode in pooling["pooling_mode"])
        layers = [read_layer(*module) for module in self._layers()]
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
        if head.task == "regress" and name is not None:
            require(
                name in _ACTIVATIONS,
                f"activation_fn {name:.80} is not one of torch's {', '.join(_ACTIVATIONS)}",
            )
            activation: Any = _ACTIVATIONS[name]
            return replace(head, score_activation=activation)
        if name not in (None, "Identity"):
            warn_of_ignored("settings", f"activation_fn {name}")
        return head


def prompt_length(tokenizer_json: str | None, prompt: str | None) -> int:
    """How many of a text's first tokens are its prompt's, with the special token before them."""
    if not (prompt and tokenizer_json):
        return 0
    from loopfold.data.text.tokenizer import as_plain_text, read_backend  # only needed for text

    backend = read_backend(tokenizer_json, TOKENIZER)
    as_plain_text(backend)
    is_special = backend.encode(prompt).special_tokens_mask
    return len(is_special) - sum(is_special[-1:])


def write_sentence_files(model: Encoder, length: int, folder: Path) -> None:
    """Beside a checkpoint of transformers, under the names that the most versions read."""
    encoder, names = model.settings, {summary: mode for mode, summary in _SUMMARIES.items()}
    modes = [names[summary] for summary in (encoder.summary, *encoder.more_summaries)]
    pooling: dict[str, Any] = {"pooling_mode": modes}
    if modes == [mode for mode in _FLAGS if mode in modes]:
        pooling = {_FLAGS[mode]: mode in modes for mode in (*_FIRST_FLAGS, *modes)}
    if not encoder.pools_prompt:
        pooling["include_prompt"] = False
    steps = ["Transformer", "Pooling", *write_layers(model, folder, first=2)]
    files = {
        "sentence_bert_config.json": {"max_seq_length": length, "do_lower_case": False},
        f"1_Pooling/{CONFIG}": {"word_embedding_dimension": model.config.width, **pooling},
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
    for name, content in {MODULES: modules, MODEL: model, **more}.items():
        make_folder((folder / name).parent)
        write_text(folder / name, json.dumps(content, indent=2) + "\n")


def _with_modes(pooling: Settings) -> Settings:
    """With `pooling_mode` as a list. Older versions wrote a flag for each mode."""
    flagged = [mode for mode, flag in _FLAGS.items() if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    rest = {key: value for key, value in pooling.items() if key not in _FLAGS.values()}
    return rest | {"pooling_mode": [modes] if isinstance(modes, str) else modes}
