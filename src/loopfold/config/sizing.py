"""The width that suits a layout and a budget."""

from collections.abc import Callable

from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig
from loopfold.config.recipe import Budget

WIDTHS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
TOKENS_PER_MAC = 3  # training tokens for each multiply-add that a token costs
MAX_EPOCHS = 8  # more passes over the same text teach little, and a wider model would memorise it

# Nominal, not timed, so that the same command on the same hardware always builds the same model.
CPU_MACS_PER_THREAD_SECOND = 4e10
ACCELERATOR_MACS_PER_SECOND = 1e13


def derive_width(
    build: Callable[[int], ModelConfig],
    budget: Budget,
    batch_size: int,
    data_tokens: int,
    threads: int | None,
    processes: int = 1,
) -> int:
    """The widest model that the budget can train well. `threads` is None on an accelerator."""
    rate = CPU_MACS_PER_THREAD_SECOND * threads if threads else ACCELERATOR_MACS_PER_SECOND
    rate *= processes

    def affordable(width: int) -> bool:
        config = build(width)
        macs = cost(config).macs_per_token
        if budget.minutes:
            tokens = 60 * budget.minutes * rate / (3 * macs)  # the backward pass costs double
        else:
            tokens = (budget.steps or 0) * batch_size * config.context
        return min(tokens, MAX_EPOCHS * data_tokens) >= TOKENS_PER_MAC * macs

    return max(filter(affordable, WIDTHS), default=WIDTHS[0])
