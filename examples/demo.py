"""Shows a loop solving a larger maze than any it saw, and trains a language model.

The text is Python's standard library, or a given path.
"""

import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from random import Random

import loopfold
from loopfold.reasoning.puzzles import maze

LAYOUT = "1-2x4e/2-1"
PACKAGES = ("", "asyncio", "email", "http", "importlib", "logging", "unittest")
SIZE, SECONDS = 31, 8  # of the maze that is drawn, and of its drawing
COLOURS = {"#": 236, ".": 255, "o": 208, "S": 34, "G": 27}  # among a terminal's 256


def command(title, *arguments):
    print(f"\n== {title}\n", flush=True)
    if status := subprocess.call([sys.executable, "-m", "loopfold", *map(str, arguments)]):
        sys.exit(status)


def coloured(grid):
    """Returns a grid's lines. A half block shows two cells, one above the other."""
    rows = [*grid.split(), "#" * SIZE]
    return [
        "".join(f"\x1b[38;5;{COLOURS[a]};48;5;{COLOURS[b]}m▀" for a, b in zip(*pair, strict=True))
        + "\x1b[0m"
        for pair in zip(rows[::2], rows[1::2], strict=False)
    ]


def draw(run):
    print(f"\n== Its answer to a maze of {SIZE} x {SIZE}, pass by pass\n")
    model, (prompt, wanted) = loopfold.load(run), maze(SIZE, Random())
    assert isinstance(model, loopfold.Reasoner)
    answers = model.by_pass(prompt)
    answers = answers[: answers.index(answers[-1]) + 1]
    if sys.stdout.isatty():
        for passes, answer in enumerate(answers, 1):
            lines = [*coloured(answer), f"pass {passes}"]
            back = f"\x1b[{len(lines)}F" if passes > 1 else ""
            print(back + "\n".join(lines), flush=True)
            time.sleep(SECONDS / len(answers))
    else:
        print(answers[-1])
    print(
        f"After {len(answers)} passes the path is", "right." if answers[-1] == wanted else "wrong."
    )


def main():
    library = Path(sysconfig.get_path("stdlib"))
    source = [path for name in PACKAGES for path in sorted((library / name).glob("*.py"))]
    data, prompt = (sys.argv[1:], "It was") if sys.argv[1:] else (source, "def read(self")
    folder = Path("runs") / time.strftime("demo-%Y%m%d-%H%M%S")

    run = folder / "maze"
    training = "--task", "maze", "--minutes", 1.5, "--out", run
    command("One looped block, on mazes of 11 x 11", "train", "reasoning", *training)
    command("Its score on larger mazes", "eval", run, "--lengths", 11, SIZE, "--problems", 30)
    draw(run)

    run = folder / "language"
    language = "--data", *data, "--layout", LAYOUT, "--minutes", 1.5, "--out", run
    command("A looped, sparse and folded language model", "train", "lm", *language)
    command("A sample", "generate", run, "--prompt", prompt, "--top-k", 20, "--seed", 0)
    command("The score on held-out text", "eval", run)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
