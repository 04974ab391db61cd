"""Makes the inputs: English from Python's own manual, made-up tables, and models from the hub."""

import csv
import random
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import huggingface_hub

from benchmarks import llama_cpp

SMOLLM, GRANITE = "HuggingFaceTB/SmolLM2-135M", "ibm-granite/granite-3.1-1b-a400m-instruct"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = sorted(
    {
        sentence
        for text in topics.values()
        for sentence in re.findall(r"[A-Z][a-z][\w ,’\"()-]{40,240}\.", " ".join(text.split()))
    }
)


def sentences(count, seed=0):
    return random.Random(seed).choices(SENTENCES, k=count)


def text(characters, seed=0):
    return " ".join(sentences(characters // 40, seed))[:characters]


class Inputs(NamedTuple):
    """Writes input files into `folder`. Each method returns a path."""

    folder: Path
    llama_cpp: Path | None

    def model(self, name):
        patterns = ["*.json", "*.txt", "model*.safetensors"]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))

    def gguf(self, name, kind):
        path = self.folder / f"{Path(name).name}-{kind}.gguf"
        if not path.exists():
            llama_cpp.converted(self.llama_cpp, self.model(name), path, kind)
        return path

    def book(self, characters):
        path = self.folder / f"{characters}.txt"
        path.write_text(text(characters).replace(". ", ".\n"), "utf-8")
        return path

    def labelled(self, count):
        rows = [(f"{one} {n}", len(one) % 2) for n, one in enumerate(sentences(count))]
        return self._csv(f"texts-{count}.csv", [("text", "label"), *rows])

    def table(self, count):
        """Writes a table with 20 columns and a target, which the last half of the rows lack."""
        rng, rows = random.Random(0), [[*(f"x{n}" for n in range(20)), "y"]]
        for number in range(count):
            x = [round(rng.gauss(0, 1), 3) for _ in range(20)]
            rows.append([*x, "ab"[x[0] * x[1] + x[2] > 0] if number < count // 2 else ""])
        return self._csv(f"table-{count}.csv", rows)

    def _csv(self, name, rows):
        with (self.folder / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
        return self.folder / name
