"""`fit`: the one way to train. Every command that trains opens a run, and calls its `fit`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from loopfold.command import takes
from loopfold.config.cost import cost
from loopfold.config.options import Result, argument, keyword
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.records import Seed
from loopfold.errors import require
from loopfold.files import write_record
from loopfold.hardware import Hardware, has_bfloat16, out_of_memory
from loopfold.kernels.experts import path_name
from loopfold.models.folder import WEIGHTS, read_safetensors
from loopfold.models.int8 import require_floats
from loopfold.nn.trunk import Trunk
from loopfold.progress import progress
from loopfold.report.result import RunResult
from loopfold.training.best import BestModel
from loopfold.training.distributed.group import lost_ranks, world
from loopfold.training.loop import Position, TrainingLoop
from loopfold.training.objective import Objective
from loopfold.training.options import RunOptions
from loopfold.training.reporting import probe, write_run_report
from loopfold.training.run_folder import PROBE, REPORT, RunFolder, locked
from loopfold.training.setup import Setup, command_line, hardware_for, identity_of, recipe_for
from loopfold.training.step import Updater

log = logging.getLogger(__name__)

PROBE_SECONDS, PROBE_SHARE = 10, 0.05  # other loop counts are scored for the longer of these


class Fit(RunOptions):
    """Train an objective of your own."""

    objective: Objective = argument("What to train.", kw_only=False)
    recipe: Recipe | None = keyword("The whole recipe. Keywords such as learning_rate override it.")
    seed: Seed | None = keyword("The seed of all that is drawn. By default it is the objective's.")  # type: ignore[assignment]

    @property
    def has_command_line(self) -> bool:
        return False


@takes(Fit)
def fit(options: Fit) -> RunResult:
    """Trains an objective of your own in the folder `out`, or resumes the run that is there.

    Afterwards the objective is in eval mode, and has the weights that validated best. The result
    has the run's sizes, `steps` and `seconds`, and all that `validate` gave for those weights.
    """
    objective = options.objective
    require_floats(objective.model, "train")
    seed = objective.seed if options.seed is None else options.seed
    options = replace(options, seed=seed)
    config = objective.trunk.config
    recipe = recipe_for(options, options.recipe or Recipe(batch_size=objective.batch_size))
    identity = {"objective": type(objective).__qualname__} | identity_of(options, config, recipe)
    setup = Setup(options, config, recipe, identity)

    with open_run(setup, options.budget()) as run:
        if run.result:
            _load_trained(objective.to(hardware_for(options).device).eval(), run)
            return run.result
        objective.batch_size, objective.seed = recipe.batch_size, seed
        parameters = sum(weight.numel() for weight in objective.model.parameters())
        name = f"{config.layout} at width {config.width} ({parameters:,} parameters)"
        # The sequences' length is unknown, and the loss may compare the examples of a batch.
        micro_batch = options.micro_batch or recipe.batch_size
        torch.manual_seed(seed)
        title = f"Training {name} on {type(objective).__name__}"
        at = run.fit(objective, setup, options.budget(), micro_batch, title)
        objective.eval()
        return run.finish(outcome(objective, at) | {"parameters": parameters})


class OpenRun(RunFolder):
    """A run folder that `open_run` has opened. If it has a `result`, the run has finished."""

    result: RunResult | None = None

    def fit(
        self,
        objective: Objective,
        setup: Setup,
        budget: Budget,
        micro_batch: int,
        title: str,
        spent: float = 0.0,
        **entries: object,
    ) -> Position:
        """Trains from the newest checkpoint until the budget is spent, and returns the position.

        The objective and the folder then hold the best model, whose scores are the position's
        `best`. `title` opens the progress, and any `entries` are added to run.json. A new run
        starts with the seconds `spent` on preparing it.
        """
        options, hardware = setup.options, hardware_for(setup.options)
        for module in objective.modules():
            if isinstance(module, Trunk):
                module.recompute = options.recompute
        log.info("%s: %s.", title, _describe(hardware))
        updater = Updater(objective, setup.recipe, hardware, micro_batch, budget)
        on_full_memory = out_of_memory(hardware.device, lambda: updater.micro_batch_size)
        with lost_ranks(), on_full_memory, closing(updater):
            loop = TrainingLoop(updater, self, budget, options)
            loop.at.seconds = spent
            loop.resume()
            command = command_line(options)
            self.update(**entries, settings=setup.identity, command=command, result=None)
            self.forget_probe()
            with progress("training", options.quiet) as report:
                at = loop.train(report)
            if not hardware.shard:  # rank 0 alone could not run a sharded model
                world().on_rank_zero(lambda: self._probe(updater, at))
        return at

    def finish(self, result: Result) -> RunResult:
        """Writes the report and records the result, which it returns with the run's paths."""
        # The report goes first, since a run with a result is not touched again.
        world().on_rank_zero(lambda: self._write_report(result))
        self.update(result=result)
        return self.with_paths(result)

    def with_paths(self, result: Result) -> RunResult:
        return RunResult({"out": str(self.path), "report": str(self.path / REPORT)} | result)

    def _write_report(self, result: Result) -> None:
        write_run_report(self.path, self.record | {"result": result})

    def _probe(self, updater: Updater, at: Position) -> None:
        """Measures what the report shows of the model, such as its score at other loop counts."""
        objective, seconds = updater.objective, max(PROBE_SECONDS, PROBE_SHARE * at.seconds)
        with updater.hardware.autocast():
            found = probe(objective, updater.micro_batch, at.best[objective.metric], seconds)
        write_record(self.path / PROBE, found)


@contextmanager
def open_run(setup: Setup, budget: Budget, has_tokenizer: bool = False) -> Iterator[OpenRun]:
    """Opens the folder `out`, and refuses it if it holds another run.

    A run that has spent the budget comes with its `result`. Any other is locked within the block.
    """
    out = setup.options.out
    run = OpenRun.open(out, setup.identity)
    if result := run.finished(budget, has_tokenizer):
        log.info("%s has finished already. A longer budget would continue it.", out)
        run.result = run.with_paths(result)
        yield run
    else:
        device = hardware_for(setup.options).device
        # Training seeds torch's generators, and leaves them to the caller as they were.
        forked = torch.random.fork_rng([device] if device.type == "cuda" else [])
        with locked(out), forked, torch.enable_grad():
            yield OpenRun.open(out, setup.identity)  # again, now that no one else can change it


def outcome(objective: Objective, at: Position, metrics: Sequence[str] | None = None) -> Result:
    """Returns the result of a training: its sizes, and the best model's `metrics`, or else all."""
    config = objective.trunk.config
    return {
        "layout": config.layout,
        "width": config.width,
        "parameters": cost(config).parameters,
        "steps": at.step,
        "best_step": at.best["step"],
        "tokens": at.tokens,
        "seconds": at.seconds,
    } | {name: at.best[name] for name in metrics or at.best if name in at.best and name != "step"}


def _load_trained(objective: Objective, run: RunFolder) -> None:
    """Gives an objective the weights of a run that had finished before."""

    def require_same_shapes(stored: dict[str, Tensor], own: dict[str, Tensor]) -> None:
        old, new = ({n: getattr(v, "shape", None) for n, v in one.items()} for one in (stored, own))
        require(old == new, f"{run.path} holds the weights of another module; use another out")

    require_same_shapes(read_safetensors(run.path / WEIGHTS), objective.model.state_dict())
    if state := run.checkpoints.load(lambda tensor: tensor):
        require_same_shapes(state["objective"], objective.state_dict())
        objective.load_state_dict(state["objective"])
    BestModel(run, objective).restore()


def _describe(hardware: Hardware) -> str:
    device, precision = hardware.device, str(hardware.dtype).removeprefix("torch.")
    if device.type == "cuda" and not has_bfloat16(device):
        precision += " (slower, but this GPU has no bfloat16)"
    kernel = path_name(device, torch.float32 if device.type == "cpu" else hardware.dtype)
    parts = [str(device), precision, f"{kernel} kernel"]
    if world().is_distributed:
        parts.append(f"{world().size} processes with {'FSDP2' if hardware.shard else 'DDP'}")
    return ", ".join(parts)
