"""Times whole commands, and their Python functions in a process that has run them before.

Each is timed once, from its files to its result. A peer's command is a script of `peers`. Where
there is no peer, the limit is the training's arithmetic at the speed of a large matrix product, and
for a command also the time to import torch.
"""

import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.measure import race
from benchmarks.speed import peers
from benchmarks.speed.inputs import CLASSIFIER, SMOLLM, sentences
from benchmarks.speed.rows import LIMIT, SIZES, Row, peak_macs
from loopfold.cli.main import COMMANDS


def timed(function, *arguments, **keywords):
    began = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - began


def run(*words):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def run_peer(peer, *arguments):
    run("-m", peers.__name__, peer.__name__, json.dumps(arguments, default=str))


@functools.cache
def torch_seconds():
    return race({"": lambda: run_peer(peers.import_torch)}, rounds=3, warm_up=1)[""]


def ours(command, arguments, keywords, size, out=None):
    """Returns the seconds through each interface, and the multiply-adds of any training."""
    function, flags = COMMANDS[command].function(), []
    for name, given in keywords.items():
        for value in given if isinstance(given, list) else [given]:
            name = name.replace("_", "-")
            flags.append(
                {"True": f"--{name}", "False": f"--no-{name}"}.get(str(value), f"--{name}={value}")
            )
    with tempfile.TemporaryDirectory() as scratch:
        outs = [{"out": Path(scratch) / f"{n}{out}"} if out else {} for n in range(3)]
        if size == "small":
            function(*arguments, **keywords, **outs[0])
        flags += [f"--out={path}" for path in outs[2].values()]
        seconds = {
            "Python": timed(function, *arguments, **keywords, **outs[1]),
            "command": timed(run, "-m", "loopfold", *command.split(), *arguments, *flags),
        }
        logs = [log.read_text().splitlines() for log in Path(scratch).glob("1*/metrics.jsonl")]
    return seconds, max(
        (json.loads(line).get("macs", 0) for log in logs for line in log), default=0
    )


def against(name, peer, arguments, feature, size, seconds):
    if size == "small":
        peer(*arguments)
    theirs = {"Python": timed(peer, *arguments), "command": timed(run_peer, peer, *arguments)}
    return [Row(feature, way, size, seconds[way], name, theirs[way]) for way in seconds]


def start(inputs):
    folder = inputs.model(SMOLLM)
    for words in ["--help"], ["plan", "1-2x4e/2-1"]:
        seconds = race({"": lambda words=words: run("-m", "loopfold", *words)}, 3, 1)[""]
        yield Row(f"start-up: {words[0]}", "command", "", seconds, "import torch", torch_seconds())
    script = f"import loopfold; loopfold.load({str(folder)!r})"
    runs = {"ours": lambda: run("-c", script), "theirs": lambda: run_peer(peers.load, folder)}
    seconds = race(runs, rounds=1, warm_up=1)
    yield Row(
        "start-up: load", "script", "SmolLM2", seconds["ours"], "transformers", seconds["theirs"]
    )


def prepare(inputs):
    for size, times in SIZES.items():
        data = inputs.book(1_000_000 * times)
        seconds, _ = ours("prepare", [], {"data": data, "quiet": True}, size, "store")
        yield from against("tokenizers", peers.prepare, [data], "prepare", size, seconds)


def train(inputs):
    text = {"data": inputs.book(1_000_000), "width": 128}
    for command, keywords, steps, peer in [
        ("train lm", text | {"layout": "4"}, 5, peers.train_lm),
        ("train lm", text | {"layout": "1-2x4e/2-1"}, 5, None),
        ("train mlm", text, 5, peers.train_mlm),
        ("train electra", text, 5, None),
        ("train icl", {}, 15, None),
        ("train reasoning", {"task": "lookup"}, 20, None),
        ("train table", {}, 2, None),
    ]:
        feature = f"{command} {keywords.get('layout', '')}".strip()
        for size, times in SIZES.items():
            given = keywords | {"steps": steps * times, "quiet": True}
            seconds, macs = ours(command, [], given, size, "run")
            if peer:
                arguments = [text["data"], steps * times]
                yield from against("transformers", peer, arguments, feature, size, seconds)
                continue
            least = macs / peak_macs()
            yield Row(feature, "Python", size, seconds["Python"], LIMIT, least)
            yield Row(feature, "command", size, seconds["command"], LIMIT, least + torch_seconds())


def use(inputs):
    smollm, classifier = inputs.model(SMOLLM), inputs.model(CLASSIFIER)
    for size, times in SIZES.items():
        data = inputs.book(1200 * times)
        seconds, _ = ours("eval", [smollm], {"data": data, "context": 1024, "quiet": True}, size)
        yield from against(
            "transformers", peers.evaluate, [smollm, data, 1024], "eval", size, seconds
        )
    for size, times in SIZES.items():
        data = inputs.labelled(30 * times)
        seconds, _ = ours("predict", [classifier, data], {"quiet": True}, size, ".csv")
        yield from against(
            "transformers", peers.predict, [classifier, data], "predict", size, seconds
        )
    for size, times in SIZES.items():
        keywords = {"data": (data := inputs.labelled(12 * times)), "epochs": 1, "batch_size": 16}
        seconds, _ = ours("finetune", [classifier], keywords | {"quiet": True}, size, "run")
        yield from against(
            "transformers", peers.finetune, [classifier, data], "finetune", size, seconds
        )
    for rows, tokens in (1, 40), (32, 8):
        for size, times in SIZES.items():
            yield from _generate(inputs, sentences(rows), tokens * times, size)


def _generate(inputs, prompts, tokens, size):
    """Times `generate` with its loading. Beside llama.cpp's 8-bit file, ours runs in int8."""
    folder, feature = inputs.model(SMOLLM), f"generate at batch {len(prompts)}"
    keywords = {"prompt": prompts, "max_new_tokens": tokens, "temperature": 0, "drafts": False}
    seconds, _ = ours("generate", [folder], keywords | {"int8": bool(inputs.llama_cpp)}, size)
    if not inputs.llama_cpp:
        return against(
            "transformers", peers.generate, [folder, prompts, tokens], feature, size, seconds
        )
    length = sum(map(len, peers.load(folder)[1](prompts).input_ids)) // len(prompts)
    arguments = inputs.llama_cpp, inputs.gguf(SMOLLM, "q8_0"), len(prompts), length, tokens
    theirs = timed(llama_cpp.decoding_seconds, *arguments)
    return [
        Row(f"{feature}, int8", way, size, seconds[way], "llama.cpp Q8_0", theirs)
        for way in seconds
    ]


def table(inputs):
    for size, times in SIZES.items():
        data = inputs.table(400 * times)
        seconds, _ = ours("table", [data], {"target": "y"}, size, ".csv")
        yield from against("random forest", peers.table, [data], "table", size, seconds)
