"""Shows a loop solving longer problems than it saw, and trains a language model.

The text is Python's standard library, or a given path.
"""

import subprocess
import sys
import sysconfig
import time
from pathlib import Path

LAYOUT = "1-2x4e/2-1"
PACKAGES = ("", "asyncio", "email", "http", "importlib", "logging", "unittest")


def loopfold(title, *arguments):
    print(f"\n== {title}\n", flush=True)
    if status := subprocess.call([sys.executable, "-m", "loopfold", *map(str, arguments)]):
        sys.exit(status)


def main():
    library = Path(sysconfig.get_path("stdlib"))
    source = [path for name in PACKAGES for path in sorted((library / name).glob("*.py"))]
    data, prompt = (sys.argv[1:], "It was") if sys.argv[1:] else (source, "def read(self")
    run = Path("runs") / time.strftime("demo-%Y%m%d-%H%M%S")
    problems = "--task", "parity", "--max-length", 12, "--minutes", 1
    for name, layout in ("One looped block", "1x12"), ("14 unshared blocks", "14"):
        out = run / layout
        title = f"{name}, on the parity of up to 12 bits"
        loopfold(title, "train", "reasoning", *problems, "--layout", layout, "--out", out)
        loopfold(f"{name}, on more bits", "eval", out, "--lengths", 12, 24, 96, "--problems", 100)
    run /= "language"
    training = "--layout", LAYOUT, "--minutes", 2, "--out", run
    loopfold(
        "A looped, sparse and folded language model", "train", "lm", "--data", *data, *training
    )
    loopfold("A sample", "generate", run, "--prompt", prompt, "--top-k", 20, "--seed", 0)
    loopfold("The score on held-out text", "eval", run)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
