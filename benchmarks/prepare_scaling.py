"""Time and peak memory of `prepare` on ten times the Gutenberg text, against once."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.measure import THREADS, in_new_process, peak_and_seconds
from loopfold import prepare


def measure(source, copies):
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "train.jsonl.gz"
        data.write_bytes(source.read_bytes() * copies)  # gzip members may be joined
        return peak_and_seconds(lambda: prepare(data=data, out=Path(folder) / "out", quiet=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gutenberg", type=Path, help="a folder with train.jsonl.gz")
    source = parser.parse_args().gutenberg / "train.jsonl.gz"
    os.environ["RAYON_NUM_THREADS"] = str(THREADS)  # the tokenizer's
    once, tenfold = (in_new_process(measure, source, copies) for copies in (1, 10))
    for unit, small, large in zip(("MB", "s"), once, tenfold, strict=True):
        print(f"{small:.0f} {unit} once, {large:.0f} {unit} tenfold, ratio {large / small:.2f}")


if __name__ == "__main__":
    main()
