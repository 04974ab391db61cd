"""`loopfold export`

`loopfold import moeut`
"""

import logging
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from loopfold.cli.options import Export, ImportMoeut
from loopfold.command import takes
from loopfold.config.cost import cost
from loopfold.config.options import Result
from loopfold.data.text.tokenizer import given_tokenizer, read_backend
from loopfold.errors import LoopfoldError, require, require_extra
from loopfold.files import write_text
from loopfold.folders import exclusive, staged
from loopfold.interop.export import plain, plain_encoders
from loopfold.interop.export import transformers_folder as exported
from loopfold.interop.export.onnx import MODULES, write_onnx
from loopfold.interop.families.moeut import read_moeut
from loopfold.interop.load import open_model
from loopfold.interop.sentence_models import write_modules
from loopfold.interop.tokenizer_edits import for_serving
from loopfold.models.base import Model
from loopfold.models.encoder import Encoder
from loopfold.models.folder import write_files, write_model
from loopfold.models.language import LanguageModel
from loopfold.models.relayout import refitted
from loopfold.models.stored import CONFIG, ONNX_FILES, TOKENIZER, side_files, stored_tokenizer
from loopfold.training.run_folder import require_no_model

log = logging.getLogger(__name__)


GRAPH = "model.onnx"


@takes(Export)
def export(options: Export) -> Result:
    """Writes a model for ONNX Runtime, transformers or sentence-transformers."""
    model = open_model(options.model, Model)
    with exclusive(options.out):
        return _export(model, options)


def _export(model: Model, options: Export) -> Result:
    form = options.format or {"language": "transformers", "encoder": "onnx"}.get(model.kind)
    if form == "sentence-transformers" or (
        form in ("transformers", "plain") and isinstance(model, Encoder)
    ):
        return _as_plain_encoder(open_model(model, Encoder), options.out, form)
    if form in ("transformers", "plain"):
        return _for_transformers(open_model(model, LanguageModel), options.out, form)
    return _for_onnx(open_model(model, Encoder), options.out)


def _for_transformers(model: LanguageModel, out: Path, form: str) -> Result:
    if not (plain if form == "plain" else exported).is_export(out):
        require_no_model(out)
    if form == "plain":
        settings, weights = plain.unrolled(model)
        with _staged(out) as scratch:
            exported.write_for_transformers(model, settings, weights, scratch)
        return {"out": str(out), "architecture": settings["architectures"][0]}
    with _staged(out) as scratch:
        exported.write_folder(model, scratch)
    return {"out": str(out)}


def _as_plain_encoder(model: Encoder, out: Path, form: str) -> Result:
    """An embedder that has no plain form becomes a module of sentence-transformers, if asked."""
    is_embedder = model.settings.task_head() is None
    if form == "sentence-transformers" and is_embedder and model.settings.head:
        headless = replace(model.config, encoder=replace(model.settings, head=None))
        model = refitted(model, headless, keep_head=False)
    if not plain.is_export(out):
        require_no_model(out)
    try:
        settings, weights = plain_encoders.unrolled(model)
    except LoopfoldError:
        if not (form == "sentence-transformers" and is_embedder):
            raise
        require_no_model(out)
        with _staged(out) as scratch:
            write_files(model, model.state_dict(), scratch)
            write_modules(["loopfold.SentenceModule"], model.settings, {}, scratch)
        return {"out": str(out), "architecture": "loopfold.SentenceModule"}
    with _staged(out) as scratch:
        plain_encoders.write_folder(model, settings, weights, scratch)
    return {"out": str(out), "architecture": settings["architectures"][0]}


def _for_onnx(model: Encoder, out: Path) -> Result:
    require_extra("onnx", "exporting to ONNX", *MODULES)
    stored, tokenizer = stored_tokenizer(out), None
    require(
        stored is None or _vocabulary(stored) == _vocabulary(model.tokenizer_json),
        f"{out} has another model's {TOKENIZER}, which would be overwritten; use another --out",
    )
    if model.tokenizer_json is not None:
        length, prefix = model.settings.max_length, model.settings.text_prefix
        tokenizer = for_serving(
            model.tokenizer_json, TOKENIZER, length or model.config.context, prefix
        )
    name = TOKENIZER
    if stored is not None and (out / CONFIG).exists():
        name = f"onnx_{TOKENIZER}"
        log.info("%s belongs to the model, so the graph's tokenizer is %s.", TOKENIZER, out / name)
    with staged(out, ONNX_FILES) as scratch:
        inputs, outputs, difference = write_onnx(model, scratch / GRAPH)
        if tokenizer is not None:
            write_text(scratch / name, tokenizer)
    return {
        "out": str(out / GRAPH),
        "inputs": " ".join(inputs),
        "outputs": " ".join(outputs),
        "largest_difference": difference,
    }


def _vocabulary(tokenizer_json: str | None) -> dict[str, int] | None:
    return None if tokenizer_json is None else read_backend(tokenizer_json, TOKENIZER).get_vocab()


def _staged(out: Path) -> AbstractContextManager[Path]:
    """An export takes the place of an earlier one, and keeps none of its files."""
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
