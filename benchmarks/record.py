"""Parses a benchmark's arguments, and writes its figures as JSON with their hardware.

A file in `benchmarks/results` is a list of runs. Each run has its `processor`, `threads`, `torch`,
`commit` and `command`, and its `rows`, which map a name to its figures. A run with `carried_over`
says where it was copied from, and has only the fields and digits that were there. Its `commit` is
the one that published them, and its `command` is the one that repeats them.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

RESULTS = Path(__file__).with_name("results")


def argument_parser(description, *, data=False, out=None, only=None):
    """Returns a parser with the arguments that benchmarks share.

    `data` asks for the data folder, `out` names the default folder under runs/ for a benchmark's
    training runs, and `only` lists the parts that can run alone.
    """
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if data:
        parser.add_argument("data", type=Path, help="see benchmarks/quality/__init__.py")
    if out:
        parser.add_argument(
            "--out", type=Path, default=Path("runs", out), help="for its other files"
        )
    if only:
        parser.add_argument("--only", nargs="+", choices=only, default=list(only))
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder for the JSON")
    parser.set_defaults(commit=_commit())  # now, since the checkout may move during a long run
    return parser


def read_runs(name, folder=RESULTS):
    """Returns the runs in NAME.json, or an empty list if there is no such file."""
    path = folder / f"{name}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else []


def record(name, rows, arguments, threads, **hardware):
    """Adds a run to NAME.json, where its `rows` replace earlier rows of the same names.

    `threads` is the number that one measurement had. `hardware` adds fields, such as a GPU's name.
    """
    import torch

    processor = torch.cpu.get_capabilities().get("cpu_name")
    run = {
        "processor": f"{processor} ({torch.backends.cpu.get_cpu_capability()})",
        "threads": threads,
        "torch": torch.__version__,
        **hardware,
        "commit": arguments.commit,
        "command": _command(arguments),
        "rows": rows,
    }
    runs = read_runs(name, arguments.results)
    for earlier in runs:
        earlier["rows"] = {key: row for key, row in earlier["rows"].items() if key not in rows}
    text = json.dumps([one for one in (*runs, run) if one["rows"]], indent=1, ensure_ascii=False)
    arguments.results.mkdir(parents=True, exist_ok=True)
    path = arguments.results / f"{name}.json"
    path.write_text(text + "\n", "utf-8")
    print(f"Wrote {path}.", file=sys.stderr, flush=True)


def _commit():
    """Returns the checkout's commit, with a + if the source has changes, or None without git."""

    def git(*words):
        command = ["git", "-C", RESULTS.parents[1], *words]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).strip()

    try:
        changed = git("status", "--porcelain", "src")
        return git("rev-parse", "--short=7", "HEAD") + ("+" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def _command(arguments):
    """Returns the command line, with a placeholder such as DATA for each path."""
    placeholders = {
        path: name.upper()
        for name, value in vars(arguments).items()
        for path in (value if isinstance(value, list) else [value])
        if isinstance(path, Path)
    }
    words = []
    for word in sys.argv[1:]:
        words += word.split("=", 1) if word.startswith("--") else [word]
    spec = sys.modules["__main__"].__spec__
    module = spec.name.removesuffix(".__main__") if spec else Path(sys.argv[0]).name
    return shlex.join(["python", "-m", module, *(placeholders.get(Path(w), w) for w in words)])
