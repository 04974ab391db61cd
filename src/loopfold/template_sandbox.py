"""Runs a chat template in Jinja's sandbox, within limits of time and size.

A template comes with a model, and so from a stranger. Every call and every turn of a loop checks
the time, and the size of each long text or list is estimated before it is built.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 2  # of the processor's time, for one conversation
MAX_SIZE = 1 << 24  # characters of any text, and items of any list
MAX_BITS = 4096  # of a number

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_WIDE_FIELD = re.compile(r"%[-+ #0-9.]*(\d{7}|\*)|\{[^{}]*:[^{}]*(\d{7}|\{)")
# These make about as many characters as a number among their arguments says.
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes", "round"}
# These may repeat an argument for each part of their subject.
_REPEATING = {"replace", "join", "indent", "expandtabs", "wordwrap", "translate", "tojson"}
_deadline: ContextVar[float] = ContextVar("deadline")


def render(source: str, variables: Mapping[str, Any]) -> str:
    """Renders a template. It raises `ValueError` if that would exceed a limit."""
    _deadline.set(time.thread_time() + MAX_SECONDS)
    return _compiled(source).render(variables)


@functools.lru_cache(8)
def _compiled(source: str) -> Template:
    """Compiles a template with the options, filters and functions that transformers gives it."""
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols"],
        optimized=False,
    )
    environment.filters["tojson"] = _as_json
    environment.filters = {name: _limited(name, one) for name, one in environment.filters.items()}
    environment.filters |= {"_timed": _timed, "_sized": _sized}
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    del environment.globals["lipsum"]
    # transformers marks answers with {% generation %}, which changes no text.
    source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    tree = _Limiter().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def _as_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **more: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


class _Limiter(NodeTransformer):
    """Makes each loop check the time, and each literal or concatenation check its size."""

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_timed")
        builds = isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple)
        is_read = getattr(node, "ctx", "load") == "load"  # and not assigned to
        return _filtered(node, "_sized") if builds and is_read else node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with the limits checked at each operator and call."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        kept, size = [], 0
        for part in parts:
            kept.append(part)
            _require_size(size := size + len(part))
        return "".join(kept)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * (abs(right) if operator == "**" else 1)
            _require_size(max(bits, right.bit_length()) * MAX_SIZE // MAX_BITS)
        elif operator == "*":
            _require_size(_weight(left) * _weight(right))
        elif operator == "%":
            _require_room("format", [left, right])
        return _sized(super().call_binop(context, operator, left, right))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = getattr(function, "__wrapped__", function)
        given = [getattr(inner, "__self__", None), *args, *kwargs.values()]
        _require_room(getattr(inner, "__name__", ""), given)
        return super().call(context, function, *args, **kwargs)


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja's own first argument

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        if name in ("join", "sum"):  # whose subject may be a generator
            args = *args[:skipped], _sized(list(args[skipped])), *args[skipped + 1 :]
        _require_room(name, [*args[skipped:], *kwargs.values()])
        return function(*args, **kwargs)

    return limited


def _require_room(name: str, given: list[Any]) -> None:
    """Refuses a call whose result could be too large. The first of `given` is its subject."""
    _require_time()
    subject, others = given[0], given[1:]
    if name in _PADDING:
        _require_size(max((abs(one) for one in others if isinstance(one, int)), default=0))
    elif name in ("format", "format_map") and isinstance(subject, str):
        fields = subject.count("%") + subject.count("{")
        _require_size(MAX_SIZE + 1 if _WIDE_FIELD.search(subject) else fields * _size(others))
    elif name == "replace" and len(others) > 1:
        _require_size(str(subject).count(str(others[0])) * _size(others[1]))
    elif name == "join" and others:
        parts, between = (others[0], subject) if isinstance(subject, str) else (subject, others[0])
        _require_size(len(parts) * _size(between) if hasattr(parts, "__len__") else 0)
    elif name in _REPEATING:
        parts = str(subject).count("\n") + 1 if name == "indent" else _size(subject)
        _require_size(parts * max(map(_weight, others), default=0) // 4)


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _require_time()
        yield item


def _sized(value: Any) -> Any:
    _require_time()
    _require_size(_size(value))
    return value


def _weight(value: Any) -> int:
    return abs(value) if isinstance(value, int) else _size(value)


def _size(value: Any) -> int:
    """Counts the characters and items of a value, including those that are nested in it."""
    if isinstance(value, str | bytes):
        return len(value)
    if not isinstance(value, list | tuple | dict):
        return 1
    size = len(value)
    for part in _timed([*value, *value.values()] if isinstance(value, dict) else value):
        _require_size(size := size + _size(part))
    return size


def _require_time() -> None:
    if time.thread_time() > _deadline.get():
        _refuse(f"it ran for over {MAX_SECONDS} seconds")


def _require_size(size: int) -> None:
    if size > MAX_SIZE:
        _refuse(f"it would build a text or a list of over {MAX_SIZE:,} characters or items")


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
