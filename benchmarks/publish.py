"""Writes the tables of docs/results.md and README.md from the JSON in `benchmarks/results`.

A page marks a table's place with `<!--NAME-->` and `<!--end-->`, where NAME is a function here.
Each function in `TABLES` takes a `Figures`, and yields a table's heading and then its rows.
"""

import re
from pathlib import Path
from statistics import fmean, median

from benchmarks.record import RESULTS, read_runs

ROOT = Path(__file__).parents[1]
README, MANUAL = ROOT / "README.md", ROOT / "docs/results.md"
MARKED = re.compile(r"<!--(\w+)-->\n.*?<!--end-->", re.DOTALL)


class Figures:
    """Gives a benchmark's rows by name, and remembers the hardware of those that are read."""

    def __init__(self, benchmark, folder):
        self.runs = {name: run for run in read_runs(benchmark, folder) for name in run["rows"]}
        self.hardware = set()

    def __iter__(self):
        return iter(self.runs)

    def __contains__(self, name):
        return name in self.runs

    def __getitem__(self, name):
        run = self.runs[name]
        self.hardware.add((run["threads"], run["processor"]))
        return run["rows"][name]


def bits(row):
    """Formats a score in bits per byte, with its seeds' standard deviation if it has several."""
    return f"{row['score']:.3f}" + ("" if row.get("spread") is None else f"±{row['spread']:.3f}")


def longest(model):
    """Returns the greatest length at which a reasoner is scored, and its exact match there."""
    return max((int(length), score) for length, score in model["exact_match"].items())


def reasoning(figures):
    yield "Task", "Minutes", "Trained to", "Scored at", "Looped", "Unshared"
    titles = {
        "parity": "parity",
        "short-lookup": "lookup",
        "file": "digit sums",
        "copy": "copy",
        "addition": "addition",
        "arithmetic": "arithmetic",
        "listops": "ListOps",
    }
    for name, title in titles.items():
        row = figures[name]
        (length, looped), (_, unshared) = longest(row["looped"]), longest(row["unshared"])
        yield title, row["minutes"], row["trained_to"], length, f"{looped:.3f}", f"{unshared:.3f}"


def by_size(row):
    """Returns the median exact match at each size, with the worst seed's if that differs."""
    cells = []
    for size, seeds in row["by_seed"].items():
        middle, worst = f"{median(seeds):.2f}", f"{min(seeds):.2f}"
        cells.append(f"{size}: {middle}" + f" ({worst})" * (worst != middle))
    return ", ".join(cells)


def puzzles(figures):
    yield "Task", "Minutes", "Exact match by size", "Unshared"
    titles = {
        "maze": "maze",
        "prefix-sums": "prefix sums",
        "sort": "sorting",
        "small-sudoku": "4 × 4 Sudoku",
        "sudoku": "9 × 9 Sudoku",
        "flood-fill": "flood fill, untuned",
        "brackets": "unmatched brackets, untuned",
        "pointer-chasing": "pointer chasing, untuned",
    }
    for name, title in titles.items():
        row = figures[name]
        scores = (by_size(row[model]) if model in row else "-" for model in ("looped", "unshared"))
        yield title, row["minutes"], *scores


def by_budget(ladder, titles):
    budgets = sorted(ladder, key=float)
    yield "Model", *(f"{minutes} min" for minutes in budgets)
    for name, title in titles.items():
        yield title, *(bits(ladder[minutes][name]) for minutes in budgets)


def experts(figures):
    titles = {name: name for name in ("2 of 16 experts", "dense")}
    titles |= {name: f"control: {name}" for name in ("2 of 2 experts", "dense, as narrow")}
    return by_budget(figures["experts"], titles)


def folds(figures):
    titles = {"1-2/4-1": "folded `1-2/4-1`", "1-2-1": "control: `1-2-1`", "1-1-1": "flat `1-1-1`"}
    return by_budget(figures["folds"], titles)


def loops(figures):
    yield "Looped", "Bits", "Unshared", "Bits"
    rows = figures["time"]
    for looped, unshared in ("1x2", "2"), ("2x2", "4"):
        yield f"`{looped}`", bits(rows[looped]), f"`{unshared}`", bits(rows[unshared])


def shared(figures):
    yield "Model", "Bits"
    for name in "MoEUT", "unshared experts", "dense":
        yield name, bits(figures["shared"][name])


def halting(figures):
    yield "Model", "Mean passes", "Bits"
    gated, ungated = figures["gated"], figures["ungated"]
    for title, scores in [
        (f"`{gated['layout']}`, gated", gated["gate"]),
        ("the same, fixed", gated["fixed"]),
        (f"`{ungated['layout']}`", ungated["fixed"]),
    ]:
        score = min(scores, key=lambda one: abs(one["passes"] - 2))
        yield title, f"{score['passes']:.3g}", f"{score['bits_per_byte']:.4f}"


def timed(figures, feature, peer, interface="Python"):
    """Returns the rows of `make speed` for a feature and its peer, by the size of their input."""
    wanted = [feature, interface, peer]
    parts = {name: name.split("; ") for name in figures}
    return {
        size: figures[name]
        for name, (work, way, size, other) in parts.items()
        if [work, way, other] == wanted
    }


def ratios(rows, *sizes):
    """Formats the ratios at `sizes`, or else at every size, from the smallest input."""
    chosen = [rows[size] for size in sizes] or sorted(rows.values(), key=lambda row: row["theirs"])
    return "/".join(f"{row['ratio']:.2f}" for row in chosen)


def commands(figures):
    yield "Feature", "Against", "Function", "Command"
    for title, feature, peer in [
        ("`predict`", "predict", "transformers"),
        ("`eval`", "eval", "transformers"),
        ("`train lm`", "train lm 4", "transformers"),
        ("`finetune`", "finetune", "transformers"),
        ("`generate --int8`", "generate at batch 1, int8", "llama.cpp Q8_0"),
        ("`prepare`", "prepare", "tokenizers"),
        ("`table`", "table", "random forest"),
    ]:
        ways = (timed(figures, feature, peer, way) for way in ("Python", "command"))
        yield title, peer, *(ratios(rows, "small", "large") for rows in ways)


def steps(figures):
    yield "Work", "Against", "Ratio"
    for feature, peer in [
        ("a Llama's training step", "transformers"),
        ("a LoRA step", "PEFT"),
        ("a LoRA step's memory", "PEFT"),
        ("Funnel's inference", "transformers"),
        ("Funnel's training step", "our flat L12"),
        ("moeut-244m's training step", "our dense-244m"),
        ("moeut-244m's expert layer", "an MLP of equal arithmetic"),
        ("Granite's expert layer", "transformers"),
        ("ONNX with experts", "our own kernel"),
    ]:
        if rows := timed(figures, feature, peer):
            yield feature, peer, ratios(rows)


def decoding(figures):
    yield "Decoding", "Against", "SmolLM2-135M", "Granite 1B-A400M"
    models, size = ("SmolLM2", "Granite"), "128 + 128 tokens"
    for title, feature, peer in [
        ("exact", ", exact", "transformers"),
        ("exact", ", exact", "llama.cpp BF16"),
        ("int8", " in int8", "llama.cpp Q8_0"),
    ]:
        yield title, peer, *(ratios(timed(figures, one + feature, peer), size) for one in models)
    for text in "quoting", "free text":
        found = (timed(figures, f"{one} in int8, drafts on {text}", "no drafts") for one in models)
        # The prompt's length depends on Python's manual, so an earlier run may have left another.
        yield f"int8, {text}", "no drafts", *(ratios(rows, list(rows)[-1]) for rows in found)
    losses = (timed(figures, f"{one} in int8, loss", "float32")["8 kB"] for one in models)
    yield "int8's loss", "float32", *(row["note"] for row in losses)


def conversion(figures):
    yield "Model", "Untrained", "Trained", "Won back", "Folder"
    original, cost = figures["original"]["bits"], figures["tied"]["at_the_start"]
    yield "original", f"{original:.3f}", "-", "-", "-"
    for name in "tied", "tied, rank 32":
        row = figures[name]
        scores = (f"{row[key]:.3f}" for key in ("at_the_start", "bits"))
        share = (cost - row["bits"]) / (cost - original)
        yield name, *scores, f"{share:.0%}", f"{row['folder_bytes'] / 1e6:.0f} MB"


def chains(figures):
    yield "Model", "Steps", "One look-up", "Two", "Three"
    for name in "untrained", "unchanged", "looped":
        row = figures[name]
        yield name, row.get("steps", 0), *(f"{score:.2f}" for score in row["exact_match"])


def mrpc(figures):
    yield "Trainer", "Accuracy", "Seconds"
    for name in figures:
        yield name, f"{figures[name]['accuracy']:.1%}", f"{figures[name]['seconds']:.0f}"


def funnel(figures):
    yield "Layout", "Masked loss", "SST-2"
    for name in figures:
        row = figures[name]
        yield f"`{row['layout']}`", f"{row['masked_loss']:.2f}", f"{row['accuracy']:.1%}"


def shrink(figures):
    yield "Model and data", "Minutes", "Speed", "Drop"
    titles = {
        "sst2": "DistilBERT, SST-2",
        "sst2-seed-1": "the same, another seed",
        "imdb": "DistilBERT, IMDB",
        "imdb-no-folds": "the same, `--no-folds`",
        "bert": "BERT, SST-2",
        "tagger": "BERT tagger, WNUT-17",
        "embedder": "MiniLM embedder, SQuAD",
        "reranker": "MiniLM reranker, SQuAD",
    }
    for name in filter(figures.__contains__, titles):
        row = figures[name]
        drop = "{:.1f} ({:.1f} to {:.1f})".format(row["drop"], *row["drop_interval"])
        yield titles[name], f"{row['minutes']:g}", f"{row['speed']:.2f}×", drop


def shown(error):
    return "-" if error is None else f"{error:.{3 if error >= 0.01 else 4}f}"


def icl(figures):
    yield "Task, examples", "Ours", "100 passes", "Paper", "Best classical"
    for task in dict.fromkeys(name.partition(",")[0] for name in figures):
        seeds = [figures[name] for name in figures if name.startswith(f"{task}, seed")]
        ours, longer = (
            median(row[key] for row in seeds) for key in ("error", "error_at_100_passes")
        )
        worst = f" (worst {shown(max(row['error'] for row in seeds))})" if seeds[1:] else ""
        best = min(seeds[0].get("baselines", {}).values(), default=None)
        paper = "-" if seeds[0]["paper"] is None else seeds[0]["paper"]
        errors = shown(ours) + worst, shown(longer), paper, shown(best)
        yield f"{task}, {seeds[0]['examples']}", *errors


def icl_control(figures):
    yield "Task", "Looped", "Unshared", "Their steps"
    for name in (name for name in figures if name.endswith(", unshared")):
        both = figures[name]["looped"], figures[name]
        steps = " and ".join(f"{row['steps']:,}" for row in both)
        yield name.partition(",")[0], *(shown(row["error"]) for row in both), steps


def openml(figures):
    yield "Looped", "Unshared", "Logistic regression"
    yield [f"{figures['mean'][name]:.1%}" for name in ("looped", "unshared", "logistic regression")]


def mean_rank(by_table, name):
    """Returns a model's mean rank, where the highest value is first and ties share their ranks."""
    return fmean(
        0.5 + sum((other > row[name]) + (other == row[name]) / 2 for other in row.values())
        for row in by_table
    )


def mixed_tables(figures, rows, with_tuned=True):
    """Returns each table's scores, and each table of classes' log losses, negated for ranking."""
    tables = [figures[name] for name in figures if name.endswith(f", {rows} rows")]
    tables = [one for one in tables if with_tuned or not one["tuned_on"]]
    losses = [one["log_loss"] for one in tables if "log_loss" in one]
    return [one["score"] for one in tables], [{k: -v for k, v in one.items()} for one in losses]


def boosting(figures):
    every, unseen = mixed_tables(figures, 1000), mixed_tables(figures, 1000, with_tuned=False)
    names = list(every[0][0])
    yield "Measure", *names
    for measure, *both in zip(("score", "log loss"), every, unseen, strict=True):
        ranks = (
            "{:.2f} ({:.2f})".format(*(mean_rank(own, name) for own in both)) for name in names
        )
        yield f"rank by {measure}", *ranks
    for table in (table for table in figures if table.endswith(", 10000 rows")):
        scores = figures[table]["score"]
        yield table.replace("10000 rows", "10,000"), *(f"{scores[name]:.3f}" for name in names)


def table_costs(figures):
    def span(values, digits):
        return " to ".join(f"{value:.{digits}f}" for value in (min(values), max(values)))

    small = [figures[name] for name in figures if name.endswith("one row")]
    large = [figures[name] for name in figures if name.endswith("100000 rows")]
    runs = [row[name] for row in large for name in ("predict", "score")]
    yield "Work", "Seconds", "Gigabytes"
    yield "`fit`, 1,000 rows", span([row["fit"] for row in small], 1), "-"
    yield "one more row", span([row["one_more"] for row in small], 3), "-"
    peak = span([run["megabytes"] / 1024 for run in runs], 1)
    yield "`table`, 100,000 rows", span([run["seconds"] for run in runs], 0), peak


def tables(figures):
    means = {
        "accuracy, 40 examples": figures["40 examples, beside unshared"]["mean"]["accuracy"],
        "accuracy, 1,000": figures["1000 examples"]["mean"]["accuracy"],
        "R², 200": figures["regression, beside unshared"]["mean"]["r2"],
    }
    names = "looped", "unshared", "linear", "boosting"
    yield "Mean", *map(str.capitalize, names)
    for title, scores in means.items():
        yield title, *(f"{scores[name]:.3f}" if name in scores else "-" for name in names)


QUALITY = "python -m benchmarks.quality."
TABLES = {  # each function's JSON file, and the command that writes its rows
    puzzles: ("reasoning", f"{QUALITY}reasoning"),
    reasoning: ("reasoning", f"{QUALITY}reasoning"),
    experts: ("ladder", f"{QUALITY}ladder DATA --only experts"),
    folds: ("ladder", f"{QUALITY}ladder DATA --only folds"),
    loops: ("study", f"{QUALITY}study DATA --only time"),
    shared: ("ladder", f"{QUALITY}ladder DATA --only shared"),
    halting: ("halting", f"{QUALITY}halting DATA"),
    commands: ("speed", "make speed"),
    steps: ("speed", "make speed"),
    decoding: ("speed", "make speed LLAMA_CPP=PATH"),
    conversion: ("conversion", f"{QUALITY}conversion DATA --only tying"),
    chains: ("conversion", f"{QUALITY}conversion DATA --only chains"),
    mrpc: ("mrpc", f"{QUALITY}mrpc DATA"),
    funnel: ("funnel", f"{QUALITY}funnel DATA"),
    shrink: ("shrink", f"{QUALITY}shrink DATA"),
    icl: ("icl", f"{QUALITY}icl"),
    icl_control: ("icl", f"{QUALITY}icl --only unshared"),
    openml: ("openml", f"{QUALITY}openml DATA"),
    boosting: ("boosting", f"{QUALITY}boosting DATA --rows ROWS"),
    table_costs: ("table_costs", f"{QUALITY}table_costs DATA"),
    tables: ("tables", f"{QUALITY}tables DATA --unshared FOLDER"),
}


def headlines(folder):
    """Yields the README's table."""

    def link(words, anchor):
        return f"[{words}](docs/results.md#{anchor})"

    yield "Measure", "loopfold", "Baseline"
    maze = Figures("reasoning", folder)["maze"]
    (size, looped), (_, unshared) = longest(maze["looped"]), longest(maze["unshared"])
    title = "Mazes of {0} × {0}, after {minutes} minutes on {trained_to} × {trained_to}"
    title = title.format(size, **maze)
    yield link(title, "longer-problems"), f"{looped:.0%}, looped", f"{unshared:.0%}, unshared"

    ladder = Figures("ladder", folder)["experts"]
    minutes = max(ladder, key=float)
    sparse, dense = (ladder[minutes][name]["score"] for name in ("2 of 16 experts", "dense"))
    title = f"Bits per byte after {minutes} minutes"
    yield link(title, "which-layout-pays"), f"{sparse:.3f}, experts", f"{dense:.3f}, dense"

    speed = Figures("speed", folder)
    (row,) = timed(speed, "Funnel's training step", "our flat L12").values()
    title = link("An encoder's training step", "speed-and-memory")
    yield title, f"{row['ours']:.2f} s, folded", f"{row['theirs']:.2f} s, flat"

    row = timed(speed, "SmolLM2 in int8", "llama.cpp Q8_0")["128 + 128 tokens"]
    title = link("Decoding 128 tokens of SmolLM2 in int8", "decoding")
    yield title, f"{row['ours']:.2f} s", f"{row['theirs']:.2f} s, llama.cpp"

    shrunk = Figures("shrink", folder)
    if speeds := [shrunk[name]["speed"] for name in shrunk]:
        title = link(f"Speed after `shrink`, within a point, in {len(speeds)} runs", "shrinking")
        spread = f"{min(speeds):.1f}× to {max(speeds):.1f}×, median {median(speeds):.1f}×"
        yield title, spread, "1×, int8 alone"

    learners = Figures("icl", folder)
    if trees := [learners[name] for name in learners if name.startswith("decision-tree, seed")]:
        title = link("Error on trees learnt in context", "in-context-learners")
        ours, paper = median(row["error"] for row in trees), trees[0]["paper"]
        yield title, f"{ours:.3f}, in five minutes", f"{paper}, the looped paper"

    scores, _ = mixed_tables(Figures("boosting", folder), 1000)
    ours, theirs = (mean_rank(scores, name) for name in ("loopfold", "CatBoost"))
    title = link(f"Mean rank on {len(scores)} tables of up to 1,000 rows", "tables")
    yield title, f"{ours:.2f}", f"{theirs:.2f}, default CatBoost"


def markdown(rows):
    heading, *rest = ([str(cell) for cell in row] for row in rows)
    rule = "|".join(["---"] * len(heading))
    return "\n".join([" | ".join(heading), rule, *map(" | ".join, rest)])


def block(name, folder):
    """Returns a table, and under it the command and the hardware, with a link to the JSON."""
    if name == "headlines":
        return markdown(headlines(folder))
    (rows_of,) = (function for function in TABLES if function.__name__ == name)
    benchmark, command = TABLES[rows_of]
    figures = Figures(benchmark, folder)
    if not figures.runs:
        return f"Unmeasured: `{command}`"
    table, by_threads = markdown(rows_of(figures)), {}
    for threads, processor in sorted(figures.hardware):
        by_threads.setdefault(threads, []).append(processor)
    hardware = "; ".join(
        f"{threads} thread{'s' * (threads > 1)}, {', '.join(processors)}"
        for threads, processors in by_threads.items()
    )
    return f"{table}\n\n`{command}`, [{hardware}](../benchmarks/results/{benchmark}.json)"


def published(page, folder=RESULTS):
    """Returns the text of `page`, with its tables made from the JSON in `folder`."""
    return MARKED.sub(
        lambda found: f"<!--{found[1]}-->\n\n{block(found[1], folder)}\n\n<!--end-->",
        page.read_text("utf-8"),
    )


def main():
    for page in README, MANUAL:
        page.write_text(published(page), "utf-8")


if __name__ == "__main__":
    main()
