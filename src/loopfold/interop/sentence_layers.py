"""The modules that follow an embedder's pooling in sentence-transformers, to and from ours."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from loopfold.config.encoder import SummaryLayer
from loopfold.errors import require
from loopfold.files import make_folder, write_text
from loopfold.interop.settings import Keys, read_settings
from loopfold.interop.weights import read_tensors
from loopfold.models.encoder import Encoder
from loopfold.models.folder import CONFIG, WEIGHTS, write_weights

LAYERS = "summary_layers."  # our names for their weights begin so
KINDS: dict[str, Any] = {"Dense": "dense", "LayerNorm": "norm", "Normalize": "unit"}
_WEIGHT_FILES = WEIGHTS, "pytorch_model.bin"
FILES = [f"*_{module}/{file}" for module in KINDS for file in (CONFIG, *_WEIGHT_FILES)]

_ACTIVATIONS: dict[str, Any] = {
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
        name in _ACTIVATIONS,
        f"the activation {path:.80} of {folder.name} is not one of {', '.join(_ACTIVATIONS)}",
    )
    return SummaryLayer(
        width=given["out_features"],
        bias=given.get("bias", True),
        activation=_ACTIVATIONS[name],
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
    names = [name for name, ours in _ACTIVATIONS.items() if ours == layer.activation]
    require(names, f"sentence-transformers has no {layer.activation}; export with --format onnx")
    return {
        **{"in_features": inputs, "out_features": outputs, "bias": layer.bias},
        "activation_function": f"torch.nn.{names[0]}",
        **({"use_residual": True} if layer.residual else {}),
    }
