"""What each process of `test_torchrun.py` runs: a list of jobs, watched and perhaps cut short."""

import os
import pickle
import signal
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import loopfold
from loopfold.nn.layers import InitScales
from loopfold.training import step as update
from loopfold.training.distributed import checkpoint
from loopfold.training.distributed.group import world
from loopfold.training.distributed.shards import whole
from tests.support import shortcuts


@contextmanager
def watching(seen):
    """Notes the first step's gradients, the weights held before sharding, and what is gathered."""
    gradients, parallel = update.Updater.gradients, update.parallel

    def noting_gradients(self, step):
        with ExitStack() as stack:
            spies = [
                stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
                for name in dir(dist)
                if name.startswith(("all_gather_", "reduce_scatter_")) and "object" not in name
            ]
            result = gradients(self, step)
        if "gradients" not in seen:
            seen["collectives"] = sum(spy.call_count for spy in spies)
            grads = (weight.grad for weight in self.weights if weight.grad is not None)
            seen["gradients"] = [whole(grad) * world().size for grad in grads]
        return result

    def noting_weights(objective, hardware):
        seen["held"] = sum(weight.numel() for weight in objective.model.trunk.parameters())
        return parallel(objective, hardware)

    with (
        mock.patch.object(update.Updater, "gradients", noting_gradients),
        mock.patch.object(update, "parallel", noting_weights),
        mock.patch.object(
            InitScales, "of", lambda *_: InitScales(1.0, 1.0)
        ),  # zeros would hide faults
    ):
        yield


def dying(where, call):
    """The second process gets a signal, or ends in a step or before a save has its name."""
    owner, name = update.Updater, "_losses"
    if where == "save":
        owner, name = checkpoint, "_checksums"
    original, calls = getattr(owner, name), iter(range(1, call))

    def fatal(*arguments):
        if world().rank == 1 and next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGTERM if where == "signal" else signal.SIGKILL)
        return original(*arguments)

    return mock.patch.object(owner, name, fatal)


def run(job, dies=None, **options):
    seen = {}
    with watching(seen), dying(*dies) if dies else ExitStack():
        try:
            seen["result"] = getattr(loopfold, job)(**options)
        except (loopfold.LoopfoldError, KeyboardInterrupt) as error:
            seen["error"] = str(error)
    return seen


if __name__ == "__main__":
    plan = Path(sys.argv[1])
    with shortcuts():
        results = {name: run(**job) for name, job in pickle.loads(plan.read_bytes()).items()}
    torch.save(results, plan.with_suffix(f".{world().rank}"))
