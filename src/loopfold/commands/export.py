"""`loopfold export`"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loopfold.commands.options import Export
from loopfold.config.kind import kind_named
from loopfold.config.options import Result, takes
from loopfold.errors import require, require_extra
from loopfold.files import make_folder, write_text, writing
from loopfold.interop import exported
from loopfold.interop.onnx import write_onnx
from loopfold.interop.opening import as_kind, open_model
from loopfold.models.encoder import Encoder
from loopfold.models.folder import TOKENIZER
from loopfold.models.language import LanguageModel
from loopfold.training.run_folder import require_no_model

GRAPH = "model.onnx"


@takes(Export)
def export(options: Export) -> Result:
    """Writes an encoder for ONNX Runtime, or a language model for transformers."""
    model = open_model(options.model)
    if (options.format or kind_named(model.kind).export_format) == "transformers":
        return _for_transformers(as_kind(model, LanguageModel, options.model), options.out)
    return _for_onnx(as_kind(model, Encoder, options.model), options.out)


def _for_transformers(model: LanguageModel, out: Path) -> Result:
    if not exported.is_export(out):
        require_no_model(out)
    require(
        model.tokenizer_json is not None or not (out / TOKENIZER).exists(),
        f"{out} has another model's {TOKENIZER}; use another --out",
    )
    with _staged(out) as scratch:
        exported.write_folder(model, scratch)
    return {"out": str(out)}


def _for_onnx(model: Encoder, out: Path) -> Result:
    require_extra("onnx", "exporting to ONNX", "onnx", "onnxscript", "onnxruntime")
    tokenizer = out / TOKENIZER
    same = (
        tokenizer.is_file() and tokenizer.read_text("utf-8-sig", "replace") == model.tokenizer_json
    )
    require(
        same or not tokenizer.exists(),
        f"{out} has another model's {TOKENIZER}, which would be overwritten; use another --out",
    )
    with _staged(out) as scratch:
        inputs, outputs, difference = write_onnx(model, scratch / GRAPH)
        if model.tokenizer_json is not None:
            write_text(scratch / TOKENIZER, model.tokenizer_json)
    return {
        "out": str(out / GRAPH),
        "inputs": " ".join(inputs),
        "outputs": " ".join(outputs),
        "largest_difference": difference,
    }


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder whose files move to `out` once all are written."""
    make_folder(out)
    with writing(out), tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
        yield Path(scratch)
        for path in Path(scratch).iterdir():
            path.replace(out / path.name)
