"""Runs the GPU tests and benchmarks, and writes one table. It needs no network."""

import os
import re
import subprocess
import sys
import sysconfig
import time
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu.timing import Row, hardware
from benchmarks.gpu.turns import measured
from benchmarks.record import argument_parser, read_runs, record

HALF_SECONDS = 290
ROUNDS = [  # the runs are apart, since their time to the first step is measured
    ["runs:default_run", "runs:mixed_run"],
    ["experts:experts", "steps:moeut", "steps:dense", "steps:folds", "decoding:decoding"],
]


def tests(arguments):
    log = arguments.out / "tests.log"
    command = [sys.executable, "-m", "pytest", "-q", "--durations=10", "tests/gpu"]
    if find_spec("xdist"):
        command += [f"--numprocesses={min(6, os.cpu_count())}", "--dist=worksteal"]
    with log.open("w") as file:
        try:
            done = subprocess.run(command, stdout=file, stderr=file, timeout=HALF_SECONDS)
        except subprocess.TimeoutExpired:
            return [Row("Tests", f"FAILED: out of time; see {log}")]
    summary = re.sub(r" \(.*", "", log.read_text().strip().rpartition("\n")[2])
    result = f"FAILED: {summary}; see {log}" if done.returncode else summary
    return [Row("Tests, with every command that trains", result)]


def benchmarks(arguments):
    library = Path(sysconfig.get_path("stdlib"))
    data = arguments.data or sorted([*library.glob("*.py"), *library.glob("[!s]*/*.py")])
    deadline, rows = time.monotonic() + HALF_SECONDS, []
    for names in ROUNDS:
        for row in measured([f"benchmarks.gpu.{n}" for n in names], data, arguments.out, deadline):
            print(f"{row.measure}: {row.result}", file=sys.stderr, flush=True)
            rows.append(row)
    return rows


HALVES = {half.__name__: half for half in (tests, benchmarks)}


def recorded_rows(folder):
    """Returns the rows of both halves, as far as this hardware has run them."""
    halves = {}
    for run in read_runs("gpu", folder):
        if run["gpu"] == hardware():
            halves |= run["rows"]
    return [Row(**row) for name in HALVES for row in halves.get(name, [])]


def table(rows):
    verdicts = {None: "", True: ": met", False: ": missed"}
    lines = [f"| {row.measure} | {row.result} | {row.target}{verdicts[row.met]} |" for row in rows]
    return "\n".join(
        [hardware(), "", "| Measure | Result | Target on an H100 |", "|---|---|---|", *lines]
    )


def main():
    parser = argument_parser(__doc__, out="gpu")
    parser.add_argument("--only", choices=HALVES, help="one half; the table keeps the other's rows")
    parser.add_argument("--data", nargs="+", type=Path, help="text; default: Python's own source")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"There is no GPU: torch {torch.__version__} finds no CUDA device.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in [arguments.only] if arguments.only else HALVES:
        print(f"Running the {name}, for up to five minutes.", file=sys.stderr, flush=True)
        began = time.monotonic()
        half = [row._asdict() for row in HALVES[name](arguments)]
        print(f"The {name} took {time.monotonic() - began:.0f} s.", file=sys.stderr, flush=True)
        record("gpu", {name: half}, arguments, torch.get_num_threads(), gpu=hardware())
    rows = recorded_rows(arguments.results)
    (arguments.out / "table.md").write_text(table(rows) + "\n", "utf-8")
    print(
        f"\n{table(rows)}\n\nThis table, and each part's log and profile, are in {arguments.out}."
    )
    sys.exit(any(row.result.startswith("FAILED") for row in rows))


if __name__ == "__main__":
    main()
