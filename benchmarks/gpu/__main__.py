"""The GPU tests and benchmarks, as one table. It needs no network."""

import argparse
import json
import os
import re
import subprocess
import sys
import sysconfig
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu.timing import Row
from benchmarks.gpu.turns import measured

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


def hardware():
    gpu = torch.cuda.get_device_properties(0)
    others = [f"{name} {version(name)}" for name in ("triton", "transformers") if find_spec(name)]
    return (
        f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB), {os.cpu_count()} CPU cores, "
        f"torch {torch.__version__}, {', '.join(others)}"
    )


def table(rows):
    verdicts = {None: "", True: ": met", False: ": missed"}
    lines = [f"| {row.measure} | {row.result} | {row.target}{verdicts[row.met]} |" for row in rows]
    return "\n".join(
        [hardware(), "", "| Measure | Result | Target on an H100 |", "|---|---|---|", *lines]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=HALVES, help="one half; the table keeps the other's rows")
    parser.add_argument("--data", nargs="+", type=Path, help="text; default: Python's own source")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"There is no GPU: torch {torch.__version__} finds no CUDA device.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    stored, halves = arguments.out / "rows.json", {}
    if arguments.only and stored.exists():
        halves = json.loads(stored.read_text()).get(hardware(), {})
    for name in [arguments.only] if arguments.only else HALVES:
        print(f"Running the {name}, for up to five minutes.", file=sys.stderr, flush=True)
        began = time.monotonic()
        halves[name] = HALVES[name](arguments)
        print(f"The {name} took {time.monotonic() - began:.0f} s.", file=sys.stderr, flush=True)
        stored.write_text(json.dumps({hardware(): halves}))
    rows = [Row(*row) for name in HALVES for row in halves.get(name, [])]
    (arguments.out / "table.md").write_text(table(rows) + "\n", "utf-8")
    print(
        f"\n{table(rows)}\n\nThis table, and each part's log and profile, are in {arguments.out}."
    )
    sys.exit(any(row.result.startswith("FAILED") for row in rows))


if __name__ == "__main__":
    main()
