"""Runs an encoder's int8 graph in ONNX Runtime, without importing torch."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from loopfold.config.options import ModelSource
from loopfold.data.batching import Limits, by_length, padded
from loopfold.data.sources import fingerprint
from loopfold.encoders.tasks.task import Example, by_example, pieces_of
from loopfold.errors import LoopfoldError, first_line, require, require_extra
from loopfold.files import read_record, write_record
from loopfold.models.stored import WEIGHTS

log = logging.getLogger(__name__)

GRAPH, SOURCE = "model.int8.onnx", "int8.json"


class Int8Graph:
    """An encoder that was exported in int8, and is loaded in ONNX Runtime on the CPU."""

    def __init__(self, source: Path | bytes, threads: int | None = None) -> None:
        path = source if isinstance(source, Path) else GRAPH
        require_extra("onnx", f"running {path}", "onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads or 0, 3
        # Between calls, its idle threads would take the cores from all other work.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(
                source if isinstance(source, bytes) else str(source),
                options,
                ["CPUExecutionProvider"],
                disabled_optimizers=["SkipLayerNormFusion"],  # whose kernel is the slower
            )
        except Exception as error:  # its errors share no narrower class
            raise LoopfoldError(f"{path} is damaged ({first_line(error)}); restore it") from None
        self._inputs = [one.name for one in self._session.get_inputs()]
        # A graph that states no step has one scale for a whole batch, so its texts run singly.
        step = self._session.get_modelmeta().custom_metadata_map.get("length_step")
        self._step = int(step or 1)
        self._limits = Limits(Limits.of("cpu", training=False).tokens if step else 0, padding=0)

    def __call__(
        self, ids: ArrayLike, mask: ArrayLike | None, types: ArrayLike | None
    ) -> np.ndarray:
        """Returns a batch's logits or embeddings. The inputs may be arrays or tensors."""
        ids = np.asarray(ids)
        mask = np.ones_like(ids) if mask is None else np.asarray(mask).astype(np.int64)
        types = np.zeros_like(ids) if types is None else np.asarray(types)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        return self._session.run(None, {name: feed[name] for name in self._inputs})[0]

    def run_examples(self, examples: Sequence[Example]) -> list[list[np.ndarray]]:
        """Returns the logits of each example's pieces.

        A piece is padded to a size that depends on it alone. Padding moves sums in their last bit,
        and rounding to int8 would magnify that.
        """
        pieces, found = pieces_of(examples), dict[int, np.ndarray]()
        lengths = np.array([len(piece.ids) for piece in pieces])
        sizes = [max(1, -(-length // self._step)) * self._step for length in lengths.tolist()]
        for indices in by_length(sizes, self._limits):
            some, size = [pieces[index] for index in indices], sizes[indices[0]]
            ids = padded([piece.ids for piece in some], size)
            types = padded([piece.types or [] for piece in some], size)
            logits = self(ids, np.arange(size) < lengths[indices, None], types)
            found.update(zip(indices, logits, strict=True))
        return by_example(examples, found)


def mark_source(folder: Path) -> None:
    """Records which weights the folder's graph was made from."""
    write_record(folder / SOURCE, {"weights": fingerprint([folder / WEIGHTS])})


def open_int8_graph(
    model: ModelSource, wanted: bool | None, threads: int | None = None
) -> Int8Graph | None:
    """Opens the folder's graph, or returns None for float32. By default, any graph is used."""
    if model.loaded or model.path is None:  # its weights may no longer be those of the graph
        require(not wanted, "a loaded encoder runs in float32; for int8, give its folder")
        return None
    folder = model.path
    is_there = (folder / GRAPH).is_file()
    require(is_there or not wanted, f"{folder} has no {GRAPH}; make one with shrink --int8")
    if wanted is False or not is_there:
        return None
    source, weights = folder / SOURCE, folder / WEIGHTS
    can_tell = source.is_file() and weights.is_file()  # the graph may be deployed alone
    if can_tell and read_record(source).get("weights") != fingerprint([weights]):
        stale = f"{folder / GRAPH} was made from other weights than the folder's"
        require(not wanted, f"{stale}; run shrink --int8 again")
        log.warning("%s, so those run in float32.", stale)
        return None
    return Int8Graph(folder / GRAPH, threads)
