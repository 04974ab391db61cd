"""What a cell holds: a text, a list, or a label."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any
from unicodedata import normalize

_WHOLE = re.compile(r"\+?(-?)0*([0-9]{1,18})([.,]0*)?(e\+0+)?")
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?[0-9]+"""
_NUMPY_LIST = re.compile(rf"\[\s*(?:{_ITEM})(?:\s+(?:{_ITEM}))+\s*\]")
_TRUTH = {"false": 0, "true": 1}


def tidy(text: str) -> str:
    """Without the spaces that a spreadsheet or a web page may have added or changed."""
    return text.strip().replace("\N{NO-BREAK SPACE}", " ")


def structured(cell: Any) -> Any:
    """A list or dict, if the cell spells one as JSON, Python or numpy do. Else the cell."""
    if isinstance(cell, str) and cell[:1] + cell[-1:] in ("[]", "{}") and len(cell) < 1 << 20:
        if _NUMPY_LIST.fullmatch(cell):  # without commas, which Python would read as one string
            cell = f"[{', '.join(re.findall(_ITEM, cell[1:-1]))}]"
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                if isinstance(value := parse(cell), list | dict):
                    return value
    return cell


def label_key(label: str) -> str:
    """Equal for labels that differ only in case, spacing or a number's form, as 1 and 1.0."""
    key = " ".join(normalize("NFKC", label).casefold().replace("−", "-").split())
    whole = _WHOLE.fullmatch(key)
    return whole[1] + whole[2] if whole else key


def whole_number(label: str) -> int | None:
    key = label_key(label)
    return int(key) if _WHOLE.fullmatch(key) else None


def label_names(labels: Iterable[str]) -> tuple[str, ...]:
    """Each label once, in its commonest spelling: numbers by value, then words by the alphabet."""
    names: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        key = label_key(label)
        names.setdefault(key, str(label) if whole_number(key) is None else key)

    def order(name: str) -> tuple[bool, int, str]:
        return whole_number(name) is None, whole_number(name) or 0, label_key(name)

    return tuple(sorted(names.values(), key=order))


class Labels:
    """Finds a label among a model's: by name, or by index if none of them is a number."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.by_name = {label_key(name): index for index, name in enumerate(names)}
        self._known = {name: index for index, name in enumerate(names)}
        self._by_index = all(whole_number(name) is None for name in names)

    def find(self, label: str) -> int | None:
        if label in self._known:
            return self._known[label]
        key = label_key(label)
        if key in self.by_name:
            return self.by_name[key]
        if key in _TRUTH and len(self.names) == 2:
            return self.find(str(_TRUTH[key]))
        index = whole_number(key) if self._by_index else None
        return index if index is not None and 0 <= index < len(self.names) else None
