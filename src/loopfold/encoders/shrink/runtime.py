"""How a model will be served: as it is, or as an int8 graph in ONNX Runtime."""

import copy
import logging
import tempfile
from collections.abc import Mapping
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path

import torch

from loopfold.encoders.session import GRAPH, Session, mark_source
from loopfold.encoders.shrink.peer import Peer, transformers_peer
from loopfold.encoders.shrink.timing import Forward, Stopwatch
from loopfold.encoders.tasks.running import outputs
from loopfold.errors import first_line
from loopfold.interop.int8 import write_int8
from loopfold.interop.onnx import MODULES
from loopfold.models.encoder import Encoder

log = logging.getLogger(__name__)

Served = Encoder | Session


class Runtime:
    """`teacher` is the original, which was read from `source`."""

    def __init__(self, teacher: Encoder, source: Path, int8: bool) -> None:
        self.teacher, self.source, self.int8 = teacher, source, int8
        self.device = torch.device("cpu") if int8 else teacher.device

    def shipped(self, model: Encoder, folder: Path | None = None) -> Served:
        """An int8 graph is kept only if the model's `folder` is given."""
        return _in_int8(model, folder) if self.int8 else model

    @cached_property
    def original(self) -> Served:
        return self.shipped(self.teacher)

    @cached_property
    def rival(self) -> Served | None:
        """The original in int8, which is what a user could have without shrinking."""
        if self.int8:
            return self.original
        if self.device.type != "cpu" or not all(map(find_spec, MODULES)):
            return None
        try:
            return _in_int8(self.teacher, None)
        except Exception as error:  # the exporter raises many kinds
            log.warning("The original has no int8 form to compare with: %s", first_line(error))
            return None

    @cached_property
    def peer(self) -> Peer | None:
        return transformers_peer(self.source, self.teacher.config, self.device)

    @cached_property
    def _baseline(self) -> Forward:
        if self.peer:
            return self.peer.run
        return run_of(_on_cpu(self.teacher) if self.int8 else self.teacher)

    def race(
        self, stopwatch: Stopwatch, runs: Mapping[str, Forward], seconds: float
    ) -> dict[str, float]:
        """With "baseline" beside them: transformers, or else the original in float32."""
        if "original" in runs and not (self.peer or self.int8):
            times = stopwatch.race(runs, seconds)
            return times | {"baseline": times["original"]}
        return stopwatch.race({**runs, "baseline": self._baseline}, seconds)


def run_of(model: Served) -> Forward:
    return model if isinstance(model, Session) else partial(outputs, model)


def _in_int8(model: Encoder, folder: Path | None) -> Session:
    with tempfile.TemporaryDirectory() as scratch:
        path = (folder or Path(scratch)) / GRAPH
        write_int8(_on_cpu(model), path)
        if folder:
            mark_source(folder)
        return Session(path, torch.get_num_threads())


def _on_cpu(model: Encoder) -> Encoder:
    return model if model.device.type == "cpu" else copy.deepcopy(model).cpu()
