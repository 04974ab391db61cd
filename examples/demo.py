"""Trains a looped, sparse, folded model on Python's standard library, or on a given path."""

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
    training = "--layout", LAYOUT, "--minutes", 2.5, "--out", run
    loopfold("Training", "train", "lm", "--data", *data, *training)
    loopfold("A sample", "generate", run, "--prompt", prompt, "--top-k", 20, "--seed", 0)
    loopfold("The score on held-out text", "eval", run)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
