"""Scores the table learner beside an unshared one, a linear model and scikit-learn's boosting.

The ten tables are those of `openml`. All models get the same draws: 50 of 40 examples with 400 rows
scored, and 3 of 1,000 with 2,000. Regression has 200 examples and up to 500 rows scored, on six of
scikit-learn's sets, of which only diabetes is real, and on unseen tables from our prior. An R²
below -1 counts as -1. The baselines are those of `loopfold table`. No model is tuned to a table.

The tables with many categories are synthetic: four normal columns, and a normal effect for each
category. The target statistics were designed on such tables with other seeds. Here the linear model
has an indicator for every category, and "32 indicators" is the learner without target statistics.

`--unshared` takes the folder of `train table --layout 8`. It and the shipped `2x4` each trained
once, for 49 minutes on one thread; the unshared run was planned for 41 and then continued. The
layout and learning rate were chosen for the looped one alone, on synthetic tables and
scikit-learn's classification sets.
"""

import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.base import clone
from sklearn.metrics import log_loss, r2_score

from benchmarks.measure import side_by_side
from benchmarks.record import argument_parser, record
from loopfold import LoopedClassifier, LoopedRegressor
from loopfold.tabular.columns import for_estimator
from loopfold.tabular.cross_validation import baselines
from loopfold.tabular.objective import draw_table

CONTROLLED = ", beside unshared"  # ends the name of such a row, so that other runs leave it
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
    unshared = {"unshared": kind(model=arguments.unshared)} if arguments.unshared else {}
    return {"looped": kind()} | unshared


def classical(classifies, rows, coded=0):
    linear, boosting = baselines(classifies, rows, coded=coded).values()
    return {"linear": linear, "boosting": boosting}


def means(scores):
    """Returns the mean for each measure and model, from lists with the same two keys."""
    return {
        measure: {name: float(np.mean(values)) for name, values in by_model.items()}
        for measure, by_model in scores.items()
    }


def with_mean(by_table):
    first = next(iter(by_table.values()))
    scores = {
        measure: {name: [one[measure][name] for one in by_table.values()] for name in models}
        for measure, models in first.items()
    }
    return by_table | {"mean": means(scores)}


def split(x, y, rows, scored, seed):
    order = np.random.default_rng(seed).permutation(len(y))
    known, new = order[:rows], order[rows : rows + scored]
    return x[known], y[known], x[new], y[new]


def class_scores(models, x, y, rows, contexts, scored):
    warnings.simplefilter("ignore")
    scores = defaultdict(lambda: defaultdict(list))
    for seed in range(contexts):
        known, labels, new, truth = split(x, y, rows, scored, seed)
        for name, model in (models | classical(True, rows)).items():
            chances = np.zeros((len(new), y.max() + 1))
            chances[:, np.unique(labels)] = clone(model).fit(known, labels).predict_proba(new)
            loss = log_loss(truth, chances, labels=range(y.max() + 1))
            scores["accuracy"][name].append((chances.argmax(1) == truth).mean())
            scores["log_loss"][name].append(loss)
            scores["confidence"][name].append(chances.max(1).mean())
    return means(scores)


def ten(arguments):
    paths = sorted((arguments.data / "tables").glob("*.csv"))
    frames = {path.stem: pd.read_csv(path) for path in paths}
    sets = [
        (frame.drop(columns="label").to_numpy(float), pd.factorize(frame["label"], sort=True)[0])
        for frame in frames.values()
    ]
    models = learners(LoopedClassifier, arguments)
    for rows, (contexts, scored) in CONTEXTS.items():
        jobs = [(models, x, y, rows, contexts, scored) for x, y in sets]
        scores = dict(zip(frames, side_by_side(class_scores, jobs), strict=True))
        yield f"{rows} examples" + CONTROLLED * bool(arguments.unshared), with_mean(scores)


def regression_scores(models, sets):
    """Scores R², and for our learners the share of targets inside the 80% interval."""
    warnings.simplefilter("ignore")
    scores = defaultdict(lambda: defaultdict(list))
    for seed, (x, y) in enumerate(sets):
        known, targets, new, truth = split(x, y, REGRESSION_ROWS, 500, seed)
        for name, model in (models | classical(False, REGRESSION_ROWS)).items():
            fitted = clone(model).fit(known, targets)
            # The floor keeps one wild extrapolation from deciding a mean.
            scores["r2"][name].append(max(r2_score(truth, fitted.predict(new)), -1))
            if name in models:
                low, high = fitted.predict_quantiles(new, [0.1, 0.9]).T
                scores["coverage"][name].append(((low <= truth) & (truth <= high)).mean())
    return means(scores)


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
    yield "regression" + CONTROLLED * bool(arguments.unshared), with_mean(scores)


def categorical_table(seed, classifies, levels=100, columns=1, skew=0, effect=2, slope=0):
    """Draws features and targets. The categories' numbers are the last columns."""
    rng, rows = np.random.default_rng([2024, seed]), 2 * CATEGORY_ROWS
    shares = np.arange(1.0, levels + 1) ** -skew
    codes = rng.choice(levels, (rows, columns), p=shares / shares.sum())
    x = rng.normal(size=(rows, 4))
    effects, slopes = rng.normal(size=(2, columns, levels))[:, np.arange(columns), codes].sum(-1)
    y = x.sum(1) / 2 + effect * effects + slope * slopes * x[:, 0] + rng.logistic(size=rows)
    return np.hstack([x, codes]), y > 0 if classifies else y


def with_indicators(known, new, coded):
    """Replaces each coded column by its 32 commonest categories, and the log of their counts."""
    x = np.vstack([known, new])
    features = [x[:, :-coded]]
    for codes in x[:, -coded:].T.astype(int):
        counts = np.bincount(codes[: len(known)], minlength=codes.max() + 1)
        common = np.argsort(-counts, kind="stable")[:32]
        features += [codes[:, None] == common, np.log(counts[codes].clip(1))]
    return np.split(np.column_stack(features), [len(known)])


def category_scores(classifies, case):
    warnings.simplefilter("ignore")
    learner = (LoopedClassifier if classifies else LoopedRegressor)()
    scores, coded = defaultdict(list), case.get("columns", 1)
    for seed in range(CATEGORY_DRAWS):
        x, y = categorical_table(seed, classifies, **case)
        known, targets, new, truth = split(x, y, CATEGORY_ROWS, CATEGORY_ROWS, seed)
        runs = {
            "looped": (learner, for_estimator(known, coded), for_estimator(new, coded)),
            "32 indicators": (learner, *with_indicators(known, new, coded)),
        }
        for name, other in classical(classifies, CATEGORY_ROWS, coded).items():
            runs[name] = other, known, new
        for name, (one, examples, asked) in runs.items():
            scores[name].append(clone(one).fit(examples, targets).score(asked, truth))
    return means({"accuracy" if classifies else "r2": scores})


def categories(arguments):
    for classifies, name in (True, "categories"), (False, "categories, regression"):
        jobs = [(classifies, case) for case in CATEGORY_CASES.values()]
        yield name, dict(zip(CATEGORY_CASES, side_by_side(category_scores, jobs), strict=True))


PARTS = {part.__name__: part for part in (ten, regression, categories)}


def main():
    parser = argument_parser(__doc__, data=True, only=PARTS)
    parser.add_argument("--unshared", type=Path, help="a learner from train table, as the control")
    arguments, rows = parser.parse_args(), {}
    for name in arguments.only:
        rows.update(PARTS[name](arguments))
        record("tables", rows, arguments, threads=1)


if __name__ == "__main__":
    main()
