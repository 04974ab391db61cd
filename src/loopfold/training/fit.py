"""`fit`: the one way to train."""

import logging
from dataclasses import replace

import torch

from loopfold.config.options import Result, takes
from loopfold.files import write_record
from loopfold.hardware import Hardware, has_bfloat16, out_of_memory
from loopfold.kernels.experts import path_name
from loopfold.nn.trunk import Trunk
from loopfold.progress import progress
from loopfold.training.distributed.group import lost_ranks, world
from loopfold.training.job import Job
from loopfold.training.loop import Position, TrainingLoop
from loopfold.training.objective import Objective
from loopfold.training.own_job import Fit, OwnJob
from loopfold.training.reporting import probe, write_run_report
from loopfold.training.run_folder import PROBE, REPORT, RunFolder, locked
from loopfold.training.step import Updater

log = logging.getLogger(__name__)


PROBE_SECONDS, PROBE_SHARE = 10, 0.05  # other loop counts are scored for the longer of these


@takes(Fit)
def fit(options: Fit) -> Result:
    """Trains an objective of your own in the folder `out`, or resumes the run that is there."""
    job = OwnJob(options)
    result = fit_job(job)
    job.restore()
    return result


def fit_job(job: Job) -> Result:
    """What `fit` and every command that trains have in common."""
    out = job.options.out
    paths = {"out": str(out), "report": str(out / REPORT)}
    job.refuse_idle_settings()
    run = RunFolder.open(out, job.settings())
    if result := run.finished(job.budget, job.saves_tokenizer):
        log.info("%s has finished already. A longer budget would continue it.", out)
        return paths | result
    job.check()
    job.micro_batch()
    with locked(out):
        run = RunFolder.open(out, job.settings())  # again, now that no one else can change it
        entries = job.prepare(run)
        entries |= {"settings": job.settings(), "command": job.command()}
        torch.manual_seed(job.options.seed)
        objective = job.objective()
        at = Position() if objective is None else _train(job, objective, run, entries)
        result = job.result(run, objective, at)
        # The report goes first, since a run with a result is not touched again.
        entries["result"] = result
        world().on_rank_zero(lambda: _report(run, entries))
        run.update(**entries)
        job.tidy(run)
    return paths | result


def _train(job: Job, objective: Objective, run: RunFolder, entries: Result) -> Position:
    options, hardware = job.options, job.hardware
    for module in objective.modules():
        if isinstance(module, Trunk):
            module.recompute = options.recompute
    log.info("%s: %s.", job.describe(), _describe(hardware))
    updater = Updater(objective, job.recipe, hardware, job.micro_batch(), job.budget)
    on_full_memory = out_of_memory(hardware.device, lambda: updater.micro_batch_size)
    with lost_ranks(), on_full_memory, updater.meter.hook:
        loop = TrainingLoop(updater, run, job.budget, options)
        run.update(**entries, result=None)
        run.forget_probe()
        with progress("training", options.quiet) as report:
            at = loop.train(report)
        at = replace(at, valid=at.best)  # all that follows describes the model that is kept
        if not hardware.shard:  # rank 0 alone could not run a sharded model
            world().on_rank_zero(lambda: _probe(updater, run, at))
    return at


def _probe(updater: Updater, run: RunFolder, at: Position) -> None:
    objective, seconds = updater.objective, max(PROBE_SECONDS, PROBE_SHARE * at.seconds)
    with updater.hardware.autocast():
        found = probe(objective, updater.micro_batch, at.valid[objective.metric], seconds)
    write_record(run.path / PROBE, found)


def _report(run: RunFolder, entries: Result) -> None:
    write_run_report(run.path, run.record | entries)


def _describe(hardware: Hardware) -> str:
    device, precision = hardware.device, str(hardware.dtype).removeprefix("torch.")
    if device.type == "cuda" and not has_bfloat16(device):
        precision += " (slower, but this GPU has no bfloat16)"
    kernel = path_name(device, torch.float32 if device.type == "cpu" else hardware.dtype)
    parts = [str(device), precision, f"{kernel} kernel"]
    if world().is_distributed:
        parts.append(f"{world().size} processes with {'FSDP2' if hardware.shard else 'DDP'}")
    return ", ".join(parts)
