"""The errors that users see."""

import math
from collections.abc import Collection, Iterable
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
    """Raises a `LoopfoldError` with the message, unless the condition holds."""
    if not condition:
        raise LoopfoldError(message)


def require_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Refuses a value outside the limits, NaN and infinity. None, a derived default, passes."""
    if value is not None and not (low <= value <= high and value < math.inf):
        allowed = f"at least {low:,}" if high == math.inf else f"between {low:,} and {high:,}"
        raise LoopfoldError(f"{name} must be {allowed}, not {value}")


def require_extra(extra: str, what: str, *modules: str) -> None:
    """Refuses `what` if any of the modules is missing, and names the extra that brings them."""
    require(
        all(map(find_spec, modules)),
        f'{what} needs more packages: in loopfold\'s folder, pip install ".[{extra}]"',
    )


def flag(option: str) -> str:
    """Returns an option's name as it is typed on the command line."""
    return f"--{option.replace('_', '-')}"


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns the remedy for an unknown name: the nearest known one, or else all of them."""
    known = list(known)
    close = get_close_matches(name, known, n=1, cutoff=0.8)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


def reject_keywords(function: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raises the `TypeError` of an unknown keyword, with the names that it may stand for."""
    for name in (name for name in given if name not in known):
        close = get_close_matches(name, known, n=2, cutoff=0.7) or [
            one
            for one in known
            if name == "".join(word[0] for word in one.split("_"))  # as lr is learning_rate
            or {*name.split("_")} & {*one.split("_")}
        ]
        remedy = f"did you mean {' or '.join(close[:3])}?" if close else "see its help()"
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}; {remedy}")


def first_line(error: BaseException) -> str:
    """Returns another library's error, cut down to fit inside one of our messages."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:200].rstrip(".")
