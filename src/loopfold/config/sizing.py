"""The width, batch, context and learning rate that suit a layout, a device and a budget.

The speeds of devices are nominal and not measured, so a command builds the same model every time.
"""

import math
import re
from collections.abc import Callable
from typing import NamedTuple, Self

from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig
from loopfold.config.recipe import Budget, Recipe


class Peak(NamedTuple):
    """A device's TFLOP/s in dense matrix products that are summed in float32."""

    bfloat16: float | None  # None if it has no such instructions
    float32: float


KNOWN_GPUS = {  # the first match counts
    "B200": Peak(2250, 75),
    "H100 PCIe": Peak(756, 51),
    "H100 NVL": Peak(835, 60),
    "H200 NVL": Peak(835, 60),
    "H100": Peak(989, 67),
    "H200": Peak(989, 67),
    "GH200": Peak(989, 67),
    "L40S": Peak(362, 92),
    "A100": Peak(312, 19.5),
    "RTX 5090": Peak(210, 105),
    "RTX 4090": Peak(165, 83),
    "A40": Peak(150, 37),
    "A10": Peak(125, 31),
    "L4": Peak(121, 30),
    "RTX 3090": Peak(71, 36),
    "A10G": Peak(70, 35),
    "V100": Peak(None, 14),
    "P100": Peak(None, 9.3),
    "T4": Peak(None, 8.1),
}
# A device that is not listed counts as a modest one, since too small a model still trains.
OTHER_GPU, OTHER_ACCELERATOR = Peak(25, 8), Peak(None, 2.6)
USUAL_SHARE_OF_PEAK = 0.2  # that the small models of a short budget reach
CPU_MACS_PER_THREAD_SECOND = 4e10


def known_gpu(name: str) -> Peak | None:
    """Returns the peak speed of the GPU with this CUDA device name, if it is listed."""
    found = (known for known in KNOWN_GPUS if re.search(rf"\b{known}\b", name, re.IGNORECASE))
    return KNOWN_GPUS.get(next(found, ""))


def peak_flops(name: str) -> float | None:
    """Returns a listed GPU's FLOP/s in bfloat16."""
    peak = known_gpu(name)
    return 1e12 * peak.bfloat16 if peak and peak.bfloat16 else None


class Speed(NamedTuple):
    """The nominal speed at which a device trains."""

    macs_per_second: float  # of one process
    is_gpu: bool

    @classmethod
    def of(cls, device_type: str, threads: int, name: str = "", bfloat16: bool = True) -> Self:
        """Returns a device's speed. `name` is a GPU's, and `bfloat16` whether it may use that."""
        if device_type == "cpu":
            return cls(CPU_MACS_PER_THREAD_SECOND * threads, is_gpu=False)
        is_gpu = device_type == "cuda"
        peak = (known_gpu(name) or OTHER_GPU) if is_gpu else OTHER_ACCELERATOR
        teraflops = peak.bfloat16 if bfloat16 and peak.bfloat16 else peak.float32
        return cls(USUAL_SHARE_OF_PEAK * 1e12 * teraflops / 2, is_gpu)


WIDTHS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
TOKENS_PER_MAC = 3  # training tokens for each multiply-add that a token costs
MAX_EPOCHS = 8  # more passes over the same text teach little, and a wider model would memorise it

DEFAULT_MINUTES = 10
CPU_CONTEXT = 256
GPU_CONTEXTS, GPU_STEP_TOKENS = (256, 1024), (1 << 12, 1 << 19)  # the least and the most
GPU_LEAST_ROWS = 32
NOMINAL_MINUTES = 2  # a budget of steps gets the batch of this one
RATE_WIDTH = 256  # on a GPU, the default rate falls as the square root of any greater width


def _gpu_step_tokens(speed: Speed, budget: Budget) -> int:
    """Returns the tokens in a step, which grow as the cube root of the run's arithmetic.

    Two minutes on an H100 get 32,768.
    """
    macs = 60 * (budget.minutes or NOMINAL_MINUTES) * speed.macs_per_second
    return _within(2 ** round(math.log2(macs ** (1 / 3) / 8)), GPU_STEP_TOKENS)


def derive_context(speed: Speed, budget: Budget) -> int:
    """Returns the default context."""
    if not speed.is_gpu:
        return CPU_CONTEXT
    return _within(_gpu_step_tokens(speed, budget) // GPU_LEAST_ROWS, GPU_CONTEXTS)


def derive_batch_size(
    recipe: Recipe, speed: Speed, budget: Budget, context: int, processes: int
) -> int:
    """Returns the default batch size, which on a CPU is that of `recipe`."""
    if not speed.is_gpu:
        return recipe.batch_size
    return processes * max(1, _gpu_step_tokens(speed, budget) // context)


def derive_rate(recipe: Recipe, speed: Speed, width: int) -> float:
    """Returns the default learning rate, which on a CPU is that of `recipe`."""
    if not speed.is_gpu or width <= RATE_WIDTH:
        return recipe.learning_rate
    return float(f"{recipe.learning_rate * math.sqrt(RATE_WIDTH / width):.2g}")


def _within(value: int, limits: tuple[int, int]) -> int:
    return min(max(value, limits[0]), limits[1])


def tokens_within(minutes: float, config: ModelConfig, speed: Speed, processes: int) -> float:
    """Returns about how many tokens a model trains on in so many minutes."""
    macs = 3 * cost(config).macs_per_token  # the backward pass costs double
    return 60 * minutes * speed.macs_per_second * processes / macs


def derive_width(
    build: Callable[[int], ModelConfig],
    budget: Budget,
    batch_size: int,
    data_tokens: float,
    speed: Speed,
    processes: int = 1,
) -> int:
    """Returns the greatest width that the budget and the data can train well."""

    def affordable(width: int) -> bool:
        config = build(width)
        if budget.minutes:
            tokens = tokens_within(budget.minutes, config, speed, processes)
        else:
            tokens = (budget.steps or 0) * batch_size * config.context
        return min(tokens, MAX_EPOCHS * data_tokens) >= TOKENS_PER_MAC * cost(config).macs_per_token

    return max(filter(affordable, WIDTHS), default=WIDTHS[0])
