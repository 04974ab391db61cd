import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs, make_classification, make_friedman1
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from loopfold import LoopedClassifier, LoopedRegressor, LoopfoldError
from loopfold.tabular import ensemble
from loopfold.tabular.estimators import SHIPPED_LEARNER


@parametrize_with_checks([LoopedClassifier(permutations=1), LoopedRegressor(permutations=1)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_weights_are_small():
    assert 0 < sum(path.stat().st_size for path in SHIPPED_LEARNER.iterdir()) < 5e6


def test_it_learns_what_no_line_can_and_its_probabilities_are_calibrated():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2500, 4))
    chance = 1 / (1 + np.exp(-3 * x[:, 0] * x[:, 1]))
    y = rng.random(2500) < chance
    said = LoopedClassifier().fit(x[:500], y[:500]).predict_proba(x[500:])[:, 1]
    assert np.abs(said - chance[500:]).mean() < 0.12
    assert abs(np.maximum(said, 1 - said).mean() - ((said > 0.5) == y[500:]).mean()) < 0.05


def test_quantiles_rise_and_cover():
    x, y = make_friedman1(900, noise=1, random_state=0)
    fitted = LoopedRegressor().fit(x[:200], y[:200] + 1e9)
    quantiles = fitted.predict_quantiles(x[200:], [0.001, 0.1, 0.5, 0.9]) - 1e9
    assert (np.diff(quantiles) > 0).all() and fitted.score(x[200:], y[200:] + 1e9) > 0.75
    assert 0.7 < ((quantiles[:, 1] < y[200:]) & (y[200:] < quantiles[:, 3])).mean() < 0.9


def frame(rows, seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(
        {
            "plan": rng.choice(["basic", "plus", "pro"], rows),
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 999, rows), "D"),
            "spend": rng.normal(size=rows),
            "empty": None,
            "constant": 7,
        }
    )
    return x, np.where((x.plan == "pro") | (x.joined > "2022-01-01"), "left", "stayed")


def test_frames_work_in_pickles_and_pipelines():
    (x, y), (new, truth) = frame(150, 0), frame(100, 1)
    fitted = LoopedClassifier().fit(x, y)
    assert fitted.score(new, truth) > 0.9
    stored, said = pickle.dumps(fitted), fitted.predict_proba(new)
    assert b"torch" not in stored and np.array_equal(pickle.loads(stored).predict_proba(new), said)
    with pytest.raises(LoopfoldError, match="same order"):
        fitted.predict(new.iloc[:, ::-1])
    pipeline = make_pipeline(StandardScaler(), LoopedClassifier(loops=2, permutations=1))
    assert cross_val_score(pipeline, *make_classification(random_state=0), cv=3).mean() > 0.75


@pytest.mark.parametrize("gap", [None, pd.NA, "", "N/A"])
def test_every_gap_is_the_same_in_frames_and_arrays(gap):
    x, y = frame(40, 0)
    fitted, plain = LoopedClassifier().fit(x, y), LoopedClassifier().fit(x.to_numpy(), y)
    new, with_nan = x[:3].astype(object), x[:3].astype(object)
    for row in range(3):
        new.iloc[row, row], with_nan.iloc[row, row] = gap, np.nan
    expected = fitted.predict_proba(with_nan)
    np.testing.assert_allclose(fitted.predict_proba(new), expected)
    np.testing.assert_allclose(plain.predict_proba(new.to_numpy()), expected)
    unseen = x[:1].assign(plan="gold")
    np.testing.assert_allclose(fitted.predict_proba(unseen), expected[:1])


def test_a_row_alone_is_predicted_as_in_a_batch(monkeypatch):
    x, y = make_classification(420, random_state=0)
    fitted = LoopedClassifier().fit(x[:400], y[:400])
    together = fitted.predict_proba(x[400:])
    monkeypatch.setattr(ensemble, "NEW_ROWS_AT_ONCE", 19)
    np.testing.assert_allclose(fitted.predict_proba(x[400:]), together, atol=1e-5)


def test_what_is_constant_is_predicted():
    x = np.arange(12.0).reshape(6, 2)
    assert LoopedClassifier().fit(x, ["a"] * 6).predict_proba(x).tolist() == [[1]] * 6
    assert LoopedRegressor().fit(x, [0.1] * 6).predict_quantiles(x[:1]).tolist() == [[0.1] * 3]
    assert LoopedClassifier().fit(x * 0, [0, 0, 0, 0, 1, 1]).predict(x).tolist() == [0] * 6
    assert LoopedRegressor().fit(x * 0, range(6)).predict(x[:1]) == pytest.approx(2.5)


def test_huge_values_give_finite_answers():
    x, y = make_friedman1(60, random_state=0)
    x[0, 0], x[50, 1] = 1.7e308, -1.7e308
    assert np.isfinite(LoopedRegressor().fit(x[:40], y[:40] * 1e306).predict(x[40:])).all()


def test_many_classes_and_many_columns():
    x, y = make_blobs(350, 6, centers=25, random_state=0)
    assert LoopedClassifier(permutations=1).fit(x[:270], y[:270]).score(x[270:], y[270:]) > 0.9
    x = np.random.default_rng(0).normal(size=(400, 300))
    y = x[:, 250] > x[:, 17]
    assert LoopedClassifier(permutations=1).fit(x[:300], y[:300]).score(x[300:], y[300:]) > 0.85


def test_a_sample_of_many_rows_keeps_the_odds_and_ignores_their_order():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 3))
    y = rng.random(20_000) < 1 / (1 + np.exp(5 - 1.5 * x[:, 0]))
    said, again = (
        LoopedClassifier(permutations=1).fit(x[::step], y[::step]).predict_proba(x[:2000])[:, 1]
        for step in (1, -1)
    )
    assert np.array_equal(said, again) and said.mean() == pytest.approx(y.mean(), rel=0.35)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"loops": 0}, [0, 1], "loops must be between"),
        ({"permutations": 1.5}, [0, 1], "whole number"),
        ({"model": "/nowhere"}, [0, 1], "not a folder"),
        ({}, ["a", None], "first in row 1"),
        ({}, ["a", np.nan], "first in row 1"),
        ({}, [0.5, 1.7], "continuous"),
        ({}, [0], "inconsistent numbers"),
    ],
)
def test_bad_input(settings, y, message):
    with pytest.raises(LoopfoldError, match=message):
        LoopedClassifier(**settings).fit([[1], [2]], y)


@pytest.mark.parametrize(
    "y",
    [
        pd.Series([True, False] * 4, dtype="boolean"),
        pd.Series([2**60, 2**60 + 1] * 4, dtype="Int64"),
        pd.cut(pd.Series([0, 9] * 4), 2),
    ],
)
def test_labels_come_back_as_they_were_given(y):
    x = np.array([[0], [9]] * 4)
    assert list(map(str, LoopedClassifier().fit(x, y).predict(x))) == list(map(str, y))
