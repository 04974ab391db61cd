"""What a run on files keeps of its split, so that `eval` can tell new problems from old."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from loopfold.files import atomic, write_text
from loopfold.reasoning.symbols import Problem, digest

HELD_OUT, TRAINED = "held-out.jsonl", "trained.bin"  # the second has each prompt's digest
_DIGEST = np.dtype("<i8")


def write_split(folder: Path, trained: Sequence[Problem], held_out: Sequence[Problem]) -> None:
    rows = ({"prompt": row.prompt, "completion": row.answer} for row in held_out)
    write_text(folder / HELD_OUT, "".join(f"{json.dumps(row)}\n" for row in rows))
    with atomic(folder / TRAINED) as partial:
        np.array([digest(row.prompt) for row in trained], _DIGEST).tofile(partial)


def were_trained_on(folder: Path, problems: Sequence[Problem]) -> list[bool]:
    path = folder / TRAINED
    trained = np.frombuffer(path.read_bytes() if path.exists() else b"", _DIGEST)
    return np.isin([digest(problem.prompt) for problem in problems], trained).tolist()
