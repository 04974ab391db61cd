"""Trains a study's runs, one after another or several at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import torch

from loopfold.cli.inference import evaluate
from loopfold.config.options import Result
from loopfold.config.records import to_plain
from loopfold.encoders.pretrain import train_electra, train_mlm
from loopfold.errors import Diverged, LoopfoldError
from loopfold.icl.train import train_icl
from loopfold.language.train import train_lm
from loopfold.launch import keep_freed_memory
from loopfold.reasoning.train import train_reasoning
from loopfold.tabular.train import train_table
from loopfold.training.signals import raising_signals
from loopfold.user_code import OWN_PARTS, PLUGINS

# By objective: the function that trains it, and the score in its result that ranks the runs.
TRAINERS: dict[str, tuple[Callable[..., Result], str]] = {
    "lm": (train_lm, "bits_per_byte"),
    "reasoning": (train_reasoning, "error"),
    "mlm": (train_mlm, "loss"),
    "electra": (train_electra, "loss"),
    "icl": (train_icl, "error"),
    "table": (train_table, "loss"),
}


class RunRequest(NamedTuple):
    """One run of a study, in a form that can be sent to a worker."""

    folder: str  # within the study's
    objective: str
    keywords: dict[str, Any]
    test: dict[str, Any]  # the keywords of `evaluate`, if the run is to be scored on other text


Outcome = dict[str, Any]  # its score is None if the run diverged


def run_all(
    requests: Sequence[RunRequest], out: Path, workers: int, threads: int
) -> Iterator[tuple[str, Outcome]]:
    """Trains the runs, and yields the folder and the outcome of each as it ends."""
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
            run = partial(_run_in_worker, out=out, cwd=Path.cwd(), threads=threads, parts=parts)
            yield from pool(map(joblib.delayed(run), quiet))
        except BrokenExecutor:
            raise LoopfoldError(
                "a worker was killed, perhaps for memory, which each plans to have to itself. The "
                "same command resumes; a smaller --micro-batch needs less"
            ) from None


def _run(request: RunRequest, out: Path) -> tuple[str, Outcome]:
    (train, metric), folder = TRAINERS[request.objective], out / request.folder
    try:
        result = train(out=folder, **request.keywords)
    except Diverged:
        return request.folder, {"score": None}
    scores = evaluate(folder, **request.test) if request.test else result
    spent = {"tokens": result["tokens"], "seconds": result["seconds"]}
    return request.folder, {"score": scores[metric], **spent}


def _for_worker(request: RunRequest) -> RunRequest:
    """Makes a run quiet, and its config plain data, since a plugin's class cannot be sent."""
    keywords = request.keywords | {"quiet": True}
    if "config" in keywords:
        keywords["config"] = to_plain(keywords["config"])
    return request._replace(keywords=keywords)


def _run_in_worker(
    request: RunRequest, out: Path, cwd: Path, threads: int, parts: dict[str, Any]
) -> tuple[str, Outcome]:
    """Trains a run in a worker, which may be left from a study that ran in another folder."""
    torch.set_num_threads(threads)
    keep_freed_memory()
    OWN_PARTS.update(parts)
    with chdir(cwd):
        return _run(request, out)
