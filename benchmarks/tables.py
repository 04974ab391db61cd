"""The table learner beside classical models: scores on real and synthetic tables, time, memory.

The ten tables are those of `benchmarks.openml`. All models get the same draws: 50 of 40 examples
with 400 rows scored, and 3 of 1,000 with 2,000. Regression has 200 examples and up to 500 rows
scored, on six of scikit-learn's sets and on unseen tables from our prior. An R² below -1 counts as
-1. The baselines are those of `loopfold table`.

The tables with many categories are synthetic: four normal columns, and a normal effect for each
category. The target statistics were designed on such tables with other seeds. Here the linear model
has an indicator for every category, and "32 indicators" is the learner without target statistics.

The looped and the unshared learner each trained once, for 49 minutes on one thread; the unshared
run was planned for 41 and then continued. The layout and learning rate were chosen for the looped
one alone, on synthetic tables and scikit-learn's classification sets.
"""

import argparse
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss, r2_score

from benchmarks.measure import in_new_process, peak_and_seconds, race, set_up, side_by_side
from loopfold import LoopedClassifier, LoopedRegressor
from loopfold.report.text import table
from loopfold.tabular.columns import for_estimator
from loopfold.tabular.cross_validation import baselines
from loopfold.tabular.objective import draw_table

CONTEXTS = {40: (50, 400), 1000: (3, 2000)}  # by its rows: how many, and the rows scored for each
REGRESSION_ROWS, REGRESSION_DRAWS, SYNTHETIC_TABLES = 200, 10, 100
CATEGORY_ROWS, CATEGORY_DRAWS = 1000, 5
CATEGORY_CASES = {  # how each differs from `categorical_table`'s defaults
    "100 categories": {},
    "three such columns": {"columns": 3},
    "300, a few of them common": {"levels": 300, "skew": 1},
    "100 without effect": {"effect": 0},
    "60 that also set a slope": {"levels": 60, "slope": 2},
}


def learners(kind, arguments):
    """Each of `--models` at the default settings, and the first at each of `--settings`."""
    named = {Path(m).name if m else "looped": kind(model=m) for m in arguments.models}
    for setting in arguments.settings:
        name, value = setting.split("=")
        named[setting] = kind(model=arguments.models[0], **{name: int(value)})
    return named


def split(x, y, rows, scored, seed):
    order = np.random.default_rng(seed).permutation(len(y))
    known, new = order[:rows], order[rows : rows + scored]
    return x[known], y[known], x[new], y[new]


def class_scores(models, x, y, rows, contexts, scored):
    """Accuracy, log loss and the mean confidence, by model."""
    warnings.simplefilter("ignore")
    scores = defaultdict(list)
    for seed in range(contexts):
        known, labels, new, truth = split(x, y, rows, scored, seed)
        for name, model in (models | baselines(True, rows)).items():
            chances = np.zeros((len(new), y.max() + 1))
            chances[:, np.unique(labels)] = clone(model).fit(known, labels).predict_proba(new)
            loss = log_loss(truth, chances, labels=range(y.max() + 1))
            scores[name].append([(chances.argmax(1) == truth).mean(), loss, chances.max(1).mean()])
    return {name: np.mean(values, 0) for name, values in scores.items()}


def show(title, by_table, measures):
    models = list(next(iter(by_table.values())))
    by_table["mean"] = {m: np.mean([row[m] for row in by_table.values()], 0) for m in models}
    for index, measure in enumerate(measures):
        rows = [[name, *(row[m][index] for m in models)] for name, row in by_table.items()]
        print(table([[f"{title}, {measure}", *models], *rows]), end="\n\n", flush=True)


def ten(arguments):
    frames = {path.stem: pd.read_csv(path) for path in sorted(arguments.folder.glob("*.csv"))}
    sets = [
        (frame.drop(columns="label").to_numpy(float), pd.factorize(frame["label"], sort=True)[0])
        for frame in frames.values()
    ]
    models = learners(LoopedClassifier, arguments)
    for rows, (contexts, scored) in CONTEXTS.items():
        jobs = [(models, x, y, rows, arguments.contexts or contexts, scored) for x, y in sets]
        scores = dict(zip(frames, side_by_side(class_scores, jobs), strict=True))
        show(f"{rows:,} rows", scores, ["accuracy", "log loss", "confidence"])


def bundled(arguments):
    """The sets that the design was chosen on."""
    cases = ("iris", 40), ("wine", 40), ("breast_cancer", 300), ("digits", 1000)
    models = learners(LoopedClassifier, arguments)
    jobs = [
        (models, *getattr(datasets, f"load_{name}")(return_X_y=True), rows, 1000 // rows, 800)
        for name, rows in cases
    ]
    names = [f"{name}, {rows:,} rows" for name, rows in cases]
    scores = dict(zip(names, side_by_side(class_scores, jobs), strict=True))
    show("bundled", scores, ["accuracy", "log loss"])


def regression_scores(models, sets):
    """R² and the share inside the 80% interval, by model."""
    warnings.simplefilter("ignore")
    scores = defaultdict(list)
    for seed, (x, y) in enumerate(sets):
        known, targets, new, truth = split(x, y, REGRESSION_ROWS, 500, seed)
        for name, model in (models | baselines(False, REGRESSION_ROWS)).items():
            fitted, inside = clone(model).fit(known, targets), np.nan
            if name in models:
                low, high = fitted.predict_quantiles(new, [0.1, 0.9]).T
                inside = ((low <= truth) & (truth <= high)).mean()
            # The floor keeps one wild extrapolation from deciding a mean.
            scores[name].append([max(r2_score(truth, fitted.predict(new)), -1), inside])
    return {name: np.mean(values, 0) for name, values in scores.items()}


def regression(arguments):
    draws, rng = range(REGRESSION_DRAWS), np.random.default_rng(2024)
    sets = {
        "diabetes": [datasets.load_diabetes(return_X_y=True) for _ in draws],
        "linear": [datasets.make_regression(700, 20, noise=50, random_state=n) for n in draws],
        "sparse": [datasets.make_sparse_uncorrelated(700, random_state=n) for n in draws],
        "friedman 1": [datasets.make_friedman1(700, noise=1, random_state=n) for n in draws],
        "friedman 2": [datasets.make_friedman2(700, noise=125, random_state=n) for n in draws],
        "friedman 3": [datasets.make_friedman3(700, noise=0.1, random_state=n) for n in draws],
        "our prior": [draw_table(rng, 700, 2 + n % 19, False) for n in range(SYNTHETIC_TABLES)],
    }
    jobs = [(learners(LoopedRegressor, arguments), tables) for tables in sets.values()]
    scores = dict(zip(sets, side_by_side(regression_scores, jobs), strict=True))
    show(f"{REGRESSION_ROWS} rows", scores, ["R²", "coverage"])


def categorical_table(seed, classifies, levels=100, columns=1, skew=0, effect=2, slope=0):
    """The categories' numbers are the last columns."""
    rng, rows = np.random.default_rng([2024, seed]), 2 * CATEGORY_ROWS
    shares = np.arange(1.0, levels + 1) ** -skew
    codes = rng.choice(levels, (rows, columns), p=shares / shares.sum())
    x = rng.normal(size=(rows, 4))
    effects, slopes = rng.normal(size=(2, columns, levels))[:, np.arange(columns), codes].sum(-1)
    y = x.sum(1) / 2 + effect * effects + slope * slopes * x[:, 0] + rng.logistic(size=rows)
    return np.hstack([x, codes]), y > 0 if classifies else y


def with_indicators(known, new, coded):
    """The 32 commonest categories of each coded column, and the log of every category's count."""
    x = np.vstack([known, new])
    features = [x[:, :-coded]]
    for codes in x[:, -coded:].T.astype(int):
        counts = np.bincount(codes[: len(known)], minlength=codes.max() + 1)
        common = np.argsort(-counts, kind="stable")[:32]
        features += [codes[:, None] == common, np.log(counts[codes].clip(1))]
    return np.split(np.column_stack(features), [len(known)])


def category_scores(model, classifies, case):
    """Accuracy or R², by model."""
    warnings.simplefilter("ignore")
    learner = (LoopedClassifier if classifies else LoopedRegressor)(model=model)
    scores, coded = defaultdict(list), case.get("columns", 1)
    for seed in range(CATEGORY_DRAWS):
        x, y = categorical_table(seed, classifies, **case)
        known, targets, new, truth = split(x, y, CATEGORY_ROWS, CATEGORY_ROWS, seed)
        runs = {
            "looped": (learner, for_estimator(known, coded), for_estimator(new, coded)),
            "32 indicators": (learner, *with_indicators(known, new, coded)),
        }
        for name, other in baselines(classifies, CATEGORY_ROWS, coded=coded).items():
            runs[name] = other, known, new
        for name, (one, examples, asked) in runs.items():
            scores[name].append([clone(one).fit(examples, targets).score(asked, truth)])
    return {name: np.mean(values, 0) for name, values in scores.items()}


def categories(arguments):
    for classifies, measure in (True, "accuracy"), (False, "R²"):
        jobs = [(arguments.models[0], classifies, case) for case in CATEGORY_CASES.values()]
        scores = dict(zip(CATEGORY_CASES, side_by_side(category_scores, jobs), strict=True))
        show(f"{CATEGORY_ROWS:,} rows", scores, [measure])


def speed(arguments):
    set_up()
    x, y = datasets.make_classification(2000, 20, random_state=0)
    models = {"random forest": RandomForestClassifier()} | learners(LoopedClassifier, arguments)
    runs = {
        name: lambda model=model: clone(model).fit(x[:1000], y[:1000]).predict(x[1000:])
        for name, model in models.items()
    }
    seconds = race(runs, rounds=7)
    for name, took in seconds.items():
        print(f"{name}: {took:.3f} s, {took / seconds['random forest']:.2f}× the forest's time")


def predict_many(model, rows):
    x, y = datasets.make_classification(1000 + rows, 20, random_state=0)
    fitted = LoopedClassifier(model=model).fit(x[:1000], y[:1000])
    return peak_and_seconds(lambda: fitted.predict(x[1000:]))


def memory(arguments):
    for rows in (10_000, 100_000):
        megabytes, seconds = in_new_process(predict_many, arguments.models[0], rows)
        print(f"{rows:,} rows: {seconds:.1f} s, and {megabytes:,.0f} MB more at the peak")


PARTS = {part.__name__: part for part in (ten, bundled, regression, categories, speed, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the ten tables, each with a column 'label'")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", default=[None], help="folders from train table")
    parser.add_argument("--settings", nargs="+", default=[], help="such as loops=4 permutations=1")
    parser.add_argument("--contexts", type=int, help="for each table and size")
    arguments = parser.parse_args()
    for name in arguments.only:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
