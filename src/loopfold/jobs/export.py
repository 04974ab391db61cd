"""`loopfold export`"""

import tempfile
from pathlib import Path

from loopfold.errors import require
from loopfold.files import make_folder, write_text, writing
from loopfold.interop.onnx import require_onnx, write_onnx
from loopfold.jobs.encoder_options import Export
from loopfold.jobs.opening import as_encoder, open_model
from loopfold.jobs.options import Result, takes
from loopfold.models.folder import TOKENIZER

GRAPH = "model.onnx"


@takes(Export)
def export(options: Export) -> Result:
    """Writes model.onnx, and the model's tokenizer.json if it has one."""
    require_onnx()
    model, out = as_encoder(open_model(options.model, "cpu", None), options.model), options.out
    tokenizer = out / TOKENIZER
    same = (
        tokenizer.is_file() and tokenizer.read_text("utf-8-sig", "replace") == model.tokenizer_json
    )
    require(
        same or not tokenizer.exists(),
        f"{out} has another model's {TOKENIZER}, which would be overwritten; use another --out",
    )
    make_folder(out)
    with writing(out), tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
        inputs, outputs, difference = write_onnx(model, Path(scratch) / GRAPH)
        for path in Path(scratch).iterdir():
            path.replace(out / path.name)
    if model.tokenizer_json is not None:
        write_text(tokenizer, model.tokenizer_json)
    return {
        "out": str(out / GRAPH),
        "inputs": " ".join(inputs),
        "outputs": " ".join(outputs),
        "largest_difference": difference,
    }
