"""How a model is trained. The defaults are the best recipe that we have measured on a CPU."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from loopfold.config.records import Between, Record, Size
from loopfold.errors import require, require_range

Optimizer = Literal["muon", "adamw"]
Decay = Literal["linear", "cosine", "constant"]

MAX_STEPS = 10**12
MAX_WARMUP_SHARE = 0.25  # of a budget too short for all its warm-up steps


@dataclass(frozen=True, kw_only=True)
class Recipe(Record):
    """The optimiser, the batch and the learning-rate schedule of a run.

    Attributes:
        optimizer: "muon" for the blocks' matrices with AdamW for the rest, or "adamw" for all.
        learning_rate: The peak rate.
        weight_decay: Decoupled weight decay.
        betas, epsilon: AdamW's.
        batch_size: The sequences in a step, over all processes.
        clip: The greatest norm of the gradient, or 0 for no clipping.
        warmup_steps: The steps over which the rate rises, within a quarter of the budget.
        warmup_share: The share of the budget over which it rises, in place of steps.
        decay: The shape of its fall: "linear", "cosine" or "constant".
        decay_share: The share of the budget, at its end, over which it falls.
        final_share: The share of the peak rate that is left at the last step.
        quick_experts: Whether Muon takes three iterations for an expert, in place of five.
    """

    optimizer: Optimizer = "muon"
    learning_rate: float = 0.008
    weight_decay: float = 0.1
    betas: tuple[float, ...] = (0.9, 0.99)
    epsilon: float = 1e-8
    batch_size: Size = 8
    clip: float = 1.0
    warmup_steps: int = 20
    warmup_share: float = 0.0
    decay: Decay = "linear"
    decay_share: float = 0.7
    final_share: float = 0.02
    quick_experts: bool = False

    def check(self) -> None:
        require(self.optimizer == "muon" or not self.quick_experts, "quick_experts is for muon")
        require(self.learning_rate > 0, f"learning_rate must be above 0, not {self.learning_rate}")
        for name in ("learning_rate", "weight_decay", "clip", "warmup_steps"):
            require_range(name, getattr(self, name), 0, 1e30)  # beyond that, float32 overflows

    def batch_per_rank(self, processes: int) -> int:
        """Returns each process's rows of a batch, and refuses an uneven split."""
        rows, spare = divmod(self.batch_size, processes)
        nearest = " or ".join(str(n * processes) for n in (rows, rows + 1) if n)
        require(
            not spare,
            f"{processes} processes cannot share a batch of {self.batch_size} rows evenly; use a "
            f"number of processes that divides it or, in a new run, --batch-size {nearest}",
        )
        return rows

    def rate_at(self, step: int, progress: float) -> float:
        """Returns the rate of a step that begins with the share `progress` of the budget spent."""
        if progress < self.warmup_share:
            return self.learning_rate * max(progress / self.warmup_share, 0.01)
        if step < self.warmup_steps and progress < MAX_WARMUP_SHARE:
            warmed = max((step + 1) / self.warmup_steps, progress / MAX_WARMUP_SHARE)
            return self.learning_rate * warmed
        decayed = min(1, max(0, 1 - (1 - progress) / self.decay_share))
        shapes = {
            "linear": 1 - decayed,
            "cosine": (1 + math.cos(math.pi * decayed)) / 2,
            "constant": 1,
        }
        return self.learning_rate * (self.final_share + (1 - self.final_share) * shapes[self.decay])


@dataclass(frozen=True, kw_only=True)
class Budget(Record):
    """How long a run trains: either a number of steps, or minutes of wall time."""

    steps: Annotated[int, Between(0, MAX_STEPS)] | None = None
    minutes: float | None = None

    def check(self) -> None:
        require(
            (self.steps is None) != (self.minutes is None), "give --steps or --minutes, not both"
        )
        require(
            self.minutes is None or 0 < self.minutes <= 10**7,
            f"minutes must be above 0 and at most 10,000,000, not {self.minutes}",
        )

    def progress(self, step: int, seconds: float) -> float:
        """Returns the share of the budget that is spent."""
        if self.minutes:
            return seconds / (60 * self.minutes)
        return step / self.steps if self.steps else 1
