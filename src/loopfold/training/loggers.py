"""What a run logs besides its loss, and where else the log goes: TensorBoard, W&B or a callback."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from loopfold.errors import LoopfoldError, first_line
from loopfold.files import write_record, writing
from loopfold.hardware import Hardware
from loopfold.report.text import shareable_keys, without_folders
from loopfold.training.distributed.group import world
from loopfold.training.options import RunOptions
from loopfold.training.run_folder import BOARD, RECORD, RunFolder
from loopfold.training.step import StepResult

Logger = Callable[[dict[str, float]], object]


@contextmanager
def loggers(options: RunOptions, run: RunFolder, step: int) -> Iterator[list[Logger]]:
    """Yields the loggers of a run that goes on from `step`. Only rank 0 has any."""
    with ExitStack() as stack:
        found: list[Logger] = []

        def start() -> None:
            if options.on_log:
                found.append(options.on_log)
            if options.tensorboard:
                found.append(stack.enter_context(_tensorboard(run, step)))
            if options.wandb:
                found.append(stack.enter_context(_wandb(run, options.wandb)))

        world().on_rank_zero(start)
        yield found


@contextmanager
def _tensorboard(run: RunFolder, step: int) -> Iterator[Logger]:
    """Yields a logger that hides what a stopped attempt logged past `step`."""
    from torch.utils.tensorboard import SummaryWriter

    with writing(run.path / BOARD):
        writer = SummaryWriter(run.path / BOARD, purge_step=step + 1, flush_secs=10)

    def write(entry: dict[str, float]) -> None:
        for name, value in _shareable(entry).items():
            if name != "step":
                writer.add_scalar(name, float(value), entry["step"])

    with writer:
        yield write


@contextmanager
def _wandb(run: RunFolder, project: str) -> Iterator[Logger]:
    """Yields a logger whose id is kept with the run, so that a resumed run stays in its charts."""
    import wandb

    if "wandb" not in run.record:
        run.record["wandb"] = secrets.token_hex(8)
        write_record(run.path / RECORD, run.record)
    try:
        session = wandb.init(
            project=project,
            id=run.record["wandb"],
            name=run.path.resolve().name,
            dir=run.path,
            config=without_folders(run.record["settings"]),
            resume="allow",
            # By default it also sends the command line, the console, the code and their paths.
            settings=wandb.Settings(
                console="off",
                disable_code=True,
                disable_git=True,
                x_disable_meta=True,
                x_save_requirements=False,
            ),
        )
    except wandb.Error as error:
        raise LoopfoldError(
            f"Weights & Biases did not start ({first_line(error)}); run wandb login, or set "
            "WANDB_MODE=offline"
        ) from None
    session.define_metric("*", step_metric="step")
    with session:
        yield lambda entry: session.log(_shareable(entry))


def _shareable(entry: dict[str, float]) -> dict[str, float]:
    return {name: entry[key] for key, name in shareable_keys(entry).items()}


class Speedometer:
    """Measures a run's speed from one line of the log to the next."""

    def __init__(self, hardware: Hardware, unit: str) -> None:
        self.hardware, self.unit = hardware, unit
        self.pace = 0.0  # seconds a step
        self.shown: list[str] = []  # for the progress bar
        self._since = 0.0

    def start(self, seconds: float) -> None:
        """Starts a lap. It is also called after validating and saving, which do not count."""
        self._since = seconds

    def lap(self, results: Sequence[StepResult], seconds: float) -> dict[str, float]:
        """Returns the speed and memory of the steps that the device has just finished."""
        took, self._since = max(seconds - self._since, 1e-9), seconds
        self.pace = took / len(results)
        speed = round(sum(result.count for result in results) / took)
        figures: dict[str, float] = {"tokens_per_second": speed}
        self.shown = [f"{speed:,} {self.unit}/s"]
        if peak := self.hardware.peak_flops:
            share = 2 * sum(result.macs for result in results) / (took * peak * world().size)
            figures["mfu"] = round(share, 4)
            self.shown.append(f"{share:.0%} of peak")
        if memory := self.hardware.peak_memory():
            figures["peak_bytes"] = memory
            self.shown.append(f"{memory / 1e9:.1f} GB")
        return figures
