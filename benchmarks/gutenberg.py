"""Bits per byte on the Gutenberg validation books after ten minutes, all else at its default."""

import argparse
from pathlib import Path

import loopfold
from benchmarks.measure import set_up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gutenberg", type=Path, help="a folder with train and valid.jsonl.gz")
    parser.add_argument("--out", type=Path, default=Path("runs/gutenberg"))
    arguments = parser.parse_args()
    set_up()
    for name, layout in (("default", None), ("mixed", "1-2x4e/2-1")):
        out = arguments.out / name
        run = loopfold.train_lm(data=arguments.gutenberg / "train.jsonl.gz", out=out, layout=layout)
        score = loopfold.evaluate(out, data=arguments.gutenberg / "valid.jsonl.gz")
        print(
            f"{run['layout']}: width {run['width']}, {run['parameters']:,} parameters, "
            f"{run['tokens']:,} tokens, {score['bits_per_byte']:.3f} bits per byte"
        )


if __name__ == "__main__":
    main()
