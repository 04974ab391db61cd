"""Trains a study's runs, one after another or several at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import torch

from loopfold.cli.inference import evaluate
from loopfold.cli.options import OBJECTIVES
from loopfold.config.records import to_plain
from loopfold.errors import Diverged, LoopfoldError
from loopfold.launch import keep_freed_memory
from loopfold.registry import OWN_PARTS, find
from loopfold.training.signals import raising_signals
from loopfold.user_code import PLUGINS


class RunRequest(NamedTuple):
    folder: str  # within the study's
    objective: str
    keywords: dict[str, Any]
    test: dict[str, Any]  # the keywords of `evaluate`, if the run is to be scored on other text


Outcome = dict[str, Any]  # its score is None if the run diverged


def run_all(
    requests: Sequence[RunRequest], out: Path, workers: int, threads: int
) -> Iterator[tuple[str, Outcome]]:
    """Yields each as it ends."""
    if workers == 1:
        yield from (_run(request, out) for request in requests)
        return
    quiet = map(_for_worker, requests)
    # A worker imports the plugins itself, and is sent the parts that a script has registered.
    parts = {kind: both for kind, both in OWN_PARTS.items() if both[0].__module__ not in PLUGINS}
    stoppable = raising_signals("Stopped. The same command resumes from the last checkpoints.")
    with stoppable, joblib.parallel_config("loky", inner_max_num_threads=threads):
        pool = joblib.Parallel(workers, return_as="generator_unordered", batch_size=1)
        try:
            apart = partial(_run_apart, out=out, cwd=Path.cwd(), threads=threads, parts=parts)
            yield from pool(map(joblib.delayed(apart), quiet))
        except BrokenExecutor:
            raise LoopfoldError(
                "a worker was killed, perhaps for memory, which each plans to have to itself. The "
                "same command resumes; a smaller --micro-batch needs less"
            ) from None


def _run(request: RunRequest, out: Path) -> tuple[str, Outcome]:
    command, folder = OBJECTIVES[request.objective], out / request.folder
    try:
        result = find(command.function)(out=folder, **request.keywords)
    except Diverged:
        return request.folder, {"score": None}
    score = (evaluate(folder, **request.test) if request.test else result)[
        command.job_class().metrics[0]
    ]
    return request.folder, {
        "score": score,
        "tokens": result["tokens"],
        "seconds": result["seconds"],
    }


def _for_worker(request: RunRequest) -> RunRequest:
    """A config travels as plain data, since its classes may be a plugin's."""
    keywords = request.keywords | {"quiet": True}
    if "config" in keywords:
        keywords["config"] = to_plain(keywords["config"])
    return request._replace(keywords=keywords)


def _run_apart(
    request: RunRequest, out: Path, cwd: Path, threads: int, parts: dict[str, Any]
) -> tuple[str, Outcome]:
    """A worker may be left from an earlier study, which ran in another folder."""
    torch.set_num_threads(threads)
    keep_freed_memory()
    OWN_PARTS.update(parts)
    with chdir(cwd):
        return _run(request, out)
