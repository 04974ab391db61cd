"""Times the table learner on one more row, and on tables of 100,000 rows. It has one thread.

One more row is the median over 20 single rows, after a first, on the tables of `boosting`. It is
in process time, as their `fit` is.

The large tables are scikit-learn's synthetic ones, with 20 columns. Each is predicted and then
cross-validated by `loopfold table` in a process of its own, whose time includes starting Python and
reading the file. `rows_used` counts the examples in the leaves of the default estimator.
"""

import os
import subprocess
import sys
import time
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification, make_friedman1
from threadpoolctl import threadpool_limits

import loopfold
from benchmarks.quality.boosting import SMALL, split
from benchmarks.record import argument_parser, record

ROWS, NEW_ROWS, COLUMNS = 100_000, 1000, 20


def seconds(work, *arguments):
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def estimator_for(y):
    return loopfold.LoopedRegressor() if y.dtype.kind in "if" else loopfold.LoopedClassifier()


def one_row(arguments):
    for path in sorted((arguments.data / "mixed-tables").glob("*.csv.gz")):
        known, targets, new, _ = split(path, SMALL)
        if len(known) == SMALL:
            model = estimator_for(targets)
            fit = seconds(model.fit, known, targets)
            first, *more = (seconds(model.predict, new[row : row + 1]) for row in range(21))
            name = path.name.removesuffix(".csv.gz")
            yield f"{name}, one row", {"fit": fit, "first": first, "one_more": median(more)}


def command(*words):
    """Returns the seconds and the peak megabytes of `loopfold table`. It needs Linux."""
    began, words = time.perf_counter(), [sys.executable, "-m", "loopfold", "table", *words]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(
        [*words, "--target=y", "--quiet"], env=environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("loopfold table failed")
    return {"seconds": time.perf_counter() - began, "megabytes": usage.ru_maxrss / 1024}


def large(arguments):
    size = ROWS + NEW_ROWS
    x, y = make_classification(size, COLUMNS, n_informative=8, n_classes=3, random_state=0)
    tables = {
        "numbers": make_friedman1(size, COLUMNS, noise=1, random_state=0),
        "three classes": (x, y.astype(str)),
    }
    rows = {}
    for name, (x, y) in tables.items():
        frame = pd.DataFrame(x.round(4)).add_prefix("x").assign(y=y)
        with TemporaryDirectory() as folder:
            known, new, out = (f"{folder}/{file}.csv" for file in ("known", "new", "out"))
            frame[:ROWS].to_csv(known, index=False)
            frame[ROWS:].drop(columns="y").to_csv(new, index=False)
            rows[name] = {"predict": command(known, new, "--out", out), "score": command(known)}
    for name, (x, y) in tables.items():  # last, since a child's peak counts its parent's memory
        model = estimator_for(y).fit(x[:ROWS], y[:ROWS])
        used = np.unique(np.concatenate([batch.rows for batch in model._ensemble().batches()]))
        rows[name] |= {"rows_used": len(used), "held_out": model.score(x[ROWS:], y[ROWS:])}
        yield f"{name}, {ROWS} rows", rows[name]


PARTS = {part.__name__: part for part in (large, one_row)}


def main():
    arguments, rows = argument_parser(__doc__, data=True, only=PARTS).parse_args(), {}
    for part in arguments.only:
        with threadpool_limits(1):
            for name, row in PARTS[part](arguments):
                rows[name] = row
                print(name, row, flush=True)
    record("table_costs", rows, arguments, threads=1)


if __name__ == "__main__":
    main()
