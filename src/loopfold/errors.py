"""The errors that users see."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class LoopfoldError(ValueError):
    """Bad input. The message names the file or setting, the place and the remedy."""


class Diverged(LoopfoldError):
    """A run's loss stopped being finite."""


class Interrupted(KeyboardInterrupt):
    """A signal ended a run. The message says what was saved."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return type(self), (self.signal, str(self))  # a worker sends it to its parent


def require(condition: object, message: str) -> None:
    if not condition:
        raise LoopfoldError(message)


def require_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Passes None, which stands for a derived default, and refuses NaN and infinity."""
    if value is not None and not (low <= value <= high and value < math.inf):
        allowed = f"at least {low:,}" if high == math.inf else f"between {low:,} and {high:,}"
        raise LoopfoldError(f"{name} must be {allowed}, not {value}")


def require_extra(extra: str, what: str, *modules: str) -> None:
    require(
        all(map(find_spec, modules)),
        f'{what} needs more packages: in loopfold\'s folder, pip install ".[{extra}]"',
    )


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name."""
    known = list(known)
    close = get_close_matches(name, known, n=1, cutoff=0.8)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of our messages."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:200].rstrip(".")
