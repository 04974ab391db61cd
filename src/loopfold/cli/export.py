"""The commands `loopfold export` and `loopfold import moeut`."""

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from loopfold.cli.options import Export, ImportMoeut
from loopfold.command import takes
from loopfold.config.cost import cost
from loopfold.config.options import Result
from loopfold.data.text.tokenizer import given_tokenizer
from loopfold.errors import require
from loopfold.folders import exclusive, staged
from loopfold.interop.export import plain, plain_encoders, transformers_folder
from loopfold.interop.export.onnx import export_onnx
from loopfold.interop.families.moeut import read_moeut
from loopfold.interop.load import as_kind, open_model
from loopfold.models.base import Model
from loopfold.models.encoder import Encoder
from loopfold.models.folder import write_model
from loopfold.models.language import LanguageModel
from loopfold.models.stored import CONFIG, side_files
from loopfold.training.run_folder import require_no_model


@takes(Export)
def export(options: Export) -> Result:
    """Writes a model for ONNX Runtime, transformers or sentence-transformers."""
    model, out = open_model(options.model, Model, to_rebuild=True), options.out
    form = options.format or ("transformers" if model.kind == "language" else "onnx")
    precision = options.precision
    require(
        precision == "float32" or model.kind == "language", "--precision is for a language model"
    )
    with exclusive(out):
        if form == "onnx":
            return export_onnx(as_kind(model, Encoder), out)
        if form == "transformers" and not isinstance(model, Encoder):
            with _replacing(out, transformers_folder.is_export(out)) as scratch:
                transformers_folder.write_folder(as_kind(model, LanguageModel), scratch, precision)
            return {"out": str(out)}
        with _replacing(out, plain.is_export(out)) as scratch:
            if form == "sentence-transformers":
                name = plain_encoders.write_embedder(as_kind(model, Encoder), scratch)
                if name == plain_encoders.SENTENCE_MODULE:  # it may not replace a plain export
                    require_no_model(out)
            elif isinstance(model, Encoder):
                name = plain_encoders.write_folder(model, scratch)
            else:
                name = plain.write_folder(as_kind(model, LanguageModel), scratch, precision)
    return {"out": str(out), "architecture": name}


def _replacing(out: Path, is_export: bool) -> AbstractContextManager[Path]:
    """Stages an export. It may replace only an earlier one, and keeps none of that one's files."""
    if not is_export:
        require_no_model(out)
    return staged(out, side_files(out) if (out / CONFIG).exists() else ())


@takes(ImportMoeut)
def import_moeut(options: ImportMoeut) -> Result:
    """Writes a checkpoint of the MoEUT authors' code as a model folder."""
    require_no_model(options.out)  # before the long read
    model = read_moeut(options.file, options.depth, options.ff_active, options.attention_active)
    if options.tokenizer is not None:
        tokenizer = given_tokenizer(options.tokenizer)
        model.config.require_vocabulary(tokenizer.size, options.tokenizer)
        model.tokenizer_json = tokenizer.to_json()
        model.config = replace(model.config, end_token=tokenizer.end)
    with exclusive(options.out):
        require_no_model(options.out)
        write_model(model, model.state_dict(), options.out)
    return {
        "out": str(options.out),
        "layout": model.config.layout,
        "width": model.config.width,
        "parameters": cost(model.config).parameters,
    }
