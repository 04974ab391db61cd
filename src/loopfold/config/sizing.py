"""The width, batch, context and learning rate that suit a layout, a device and a budget."""

import math
from collections.abc import Callable

from loopfold.config.cost import cost
from loopfold.config.devices import Speed
from loopfold.config.model import ModelConfig
from loopfold.config.recipe import Budget, Recipe

WIDTHS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
TOKENS_PER_MAC = 3  # training tokens for each multiply-add that a token costs
MAX_EPOCHS = 8  # more passes over the same text teach little, and a wider model would memorise it

DEFAULT_MINUTES = 10
CPU_CONTEXT = 256
GPU_CONTEXTS, GPU_STEP_TOKENS = (256, 1024), (1 << 12, 1 << 19)  # the least and the most
GPU_LEAST_ROWS = 32
NOMINAL_MINUTES = 2  # a budget of steps gets the batch of this one
RATE_WIDTH = 256  # on a GPU, the default rate falls as the square root of any greater width


def gpu_step_tokens(speed: Speed, budget: Budget) -> int:
    """It grows as the cube root of the run's arithmetic, from 32,768 for two minutes on an H100."""
    macs = 60 * (budget.minutes or NOMINAL_MINUTES) * speed.macs_per_second
    return _within(2 ** round(math.log2(macs ** (1 / 3) / 8)), GPU_STEP_TOKENS)


def derive_context(speed: Speed, budget: Budget) -> int:
    if not speed.is_gpu:
        return CPU_CONTEXT
    return _within(gpu_step_tokens(speed, budget) // GPU_LEAST_ROWS, GPU_CONTEXTS)


def derive_batch_size(
    recipe: Recipe, speed: Speed, budget: Budget, context: int, processes: int
) -> int:
    """`recipe` is the default for a CPU."""
    if not speed.is_gpu:
        return recipe.batch_size
    return processes * max(1, gpu_step_tokens(speed, budget) // context)


def derive_rate(recipe: Recipe, speed: Speed, width: int) -> float:
    if not speed.is_gpu or width <= RATE_WIDTH:
        return recipe.learning_rate
    return float(f"{recipe.learning_rate * math.sqrt(RATE_WIDTH / width):.2g}")


def _within(value: int, limits: tuple[int, int]) -> int:
    return min(max(value, limits[0]), limits[1])


def tokens_within(minutes: float, config: ModelConfig, speed: Speed, processes: int) -> float:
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
    """The widest model that the budget can train well."""

    def affordable(width: int) -> bool:
        config = build(width)
        if budget.minutes:
            tokens = tokens_within(budget.minutes, config, speed, processes)
        else:
            tokens = (budget.steps or 0) * batch_size * config.context
        return min(tokens, MAX_EPOCHS * data_tokens) >= TOKENS_PER_MAC * cost(config).macs_per_token

    return max(filter(affordable, WIDTHS), default=WIDTHS[0])
