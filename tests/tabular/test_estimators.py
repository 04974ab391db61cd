import pickle
from concurrent.futures import ThreadPoolExecutor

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
from loopfold.tabular.learner import TableLearner

CANNOT_HOLD = {
    "check_sample_weight_equivalence_on_dense_data": "an example reads its copies, but never itself"
}


@parametrize_with_checks(
    [LoopedClassifier(permutations=1), LoopedRegressor(permutations=1)],
    expected_failed_checks=lambda _: CANNOT_HOLD,
)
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


@pytest.mark.parametrize(("rows", "levels"), [(100, 2), (1000, 4), (600, 40)])
def test_an_unseen_category_is_a_mixture_of_the_seen_ones(rows, levels):
    rng = np.random.default_rng(0)
    shop = np.arange(rows) % levels
    x = pd.DataFrame({"shop": [f"shop {n:02}" for n in shop], "spend": rng.normal(size=rows)})
    new, y = x[:4].assign(shop=["new", None, "shop 00", "shop 01"]), shop >= levels / 2
    fitted = LoopedClassifier().fit(x, y)
    said = fitted.predict_proba(new)
    np.testing.assert_allclose(said[:2], 0.5, atol=0.05)
    np.testing.assert_allclose(said[2:], fitted.predict_proba(new[2:]), atol=1e-5)
    fitted = LoopedRegressor().fit(x, 10 * y)
    np.testing.assert_allclose(fitted.predict(new[:2]), 5, atol=0.5)
    np.testing.assert_allclose(fitted.predict_quantiles(new[:1], [0.2, 0.8]), [[0, 10]], atol=1)


def test_a_row_alone_is_predicted_as_in_a_batch(monkeypatch):
    x, y = make_classification(420, random_state=0)
    fitted = LoopedClassifier().fit(x[:400], y[:400])
    together = fitted.predict_proba(x[400:])
    monkeypatch.setattr(ensemble, "NEW_ROWS_AT_ONCE", 19)
    np.testing.assert_allclose(fitted.predict_proba(x[400:]), together, atol=1e-5)


def test_one_row_takes_one_call_of_the_trunk():
    x, y = make_friedman1(403, random_state=0)
    fitted, calls = LoopedRegressor().fit(x[:400], y[:400]), []
    together = fitted.predict_quantiles(x[400:])
    fitted._ensemble().model.trunk.register_forward_hook(lambda *_: calls.append(1))
    alone = np.vstack([fitted.predict_quantiles(row) for row in x[400:, None]])
    np.testing.assert_allclose(alone, together, atol=1e-4)
    assert len(calls) == 3
    with pytest.raises(LoopfoldError, match="row 0, column 0 is infinite"):
        fitted.predict(x[:1] * np.inf)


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


def test_many_rows_keep_the_odds_in_any_order():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 3))
    y = rng.random(20_000) < 1 / (1 + np.exp(5 - 1.5 * x[:, 0]))
    said, again = (
        LoopedClassifier(permutations=1).fit(x[::step], y[::step]).predict_proba(x[:2000])[:, 1]
        for step in (1, -1)
    )
    assert np.array_equal(said, again) and said.mean() == pytest.approx(y.mean(), rel=0.35)


def waves(rows):
    """Returns a table whose target has more detail than the learner resolves in one reading."""
    x = np.random.default_rng(0).uniform(-1, 1, (rows, 3))
    return x, np.sin(12 * x[:, 0]) * np.sin(12 * x[:, 1])


def test_a_large_table_uses_all_its_rows():
    x, y = waves(6500)
    for kind, target in (LoopedRegressor, y), (LoopedClassifier, y > 0):
        few, many = (kind(permutations=2).fit(x[:n], target[:n]) for n in (1000, 6000))
        assert many.score(x[6000:], target[6000:]) > few.score(x[6000:], target[6000:]) + 0.15
        assert sum(len(batch.rows) for batch in many._ensemble().batches()) > 11_000


def test_rows_that_no_tree_can_cut_are_sampled_and_keep_the_odds():
    x = np.zeros((5000, 1))
    x[:10] = 1
    said = LoopedClassifier(permutations=1).fit(x, np.arange(5000) % 50 == 20).predict_proba([[0]])
    assert said[0, 1] == pytest.approx(0.02, rel=0.35)


def test_the_examples_are_read_once_in_bounded_memory_and_not_pickled(monkeypatch):
    x, y = make_blobs(640, 4, centers=5, cluster_std=3, random_state=0)
    fitted, new = LoopedClassifier().fit(x[:600], y[:600]), x[600:]
    said, stored = fitted.predict_proba(new), pickle.dumps(fitted)
    assert len(stored) < 500_000
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.delattr(TableLearner, "read")
        alone = np.vstack(list(pool.map(fitted.predict_proba, new[:, None])))
    np.testing.assert_allclose(alone, said, atol=1e-4)
    monkeypatch.setattr(ensemble, "MAX_KEPT_BYTES", 6_000_000)
    loaded = pickle.loads(stored)
    assert np.array_equal(loaded.predict_proba(new), said)
    np.testing.assert_allclose(loaded.predict_proba(new[:1]), said[:1], atol=1e-4)
    assert {batch.memory is None for batch in loaded._ensemble().batches()} == {True, False}
    assert not np.allclose(fitted.set_params(loops=2).predict_proba(new), said)


@pytest.mark.parametrize("rows", [200, 1000])
def test_weights_decide_between_rows_that_disagree(rows):
    rng = np.random.default_rng(0)
    x, is_heavy = rng.normal(size=(rows, 2)), rng.random(rows) < 0.5
    y, weights = np.where(is_heavy, 1, -1) * np.sign(x[:, 0]), np.where(is_heavy, 4, 1)
    new = np.column_stack([np.linspace(0.5, 1.5, 20), np.linspace(-1, 1, 20)])
    chances = LoopedClassifier().fit(x, y, weights).predict_proba(new)
    assert chances[:, 1].mean() == pytest.approx(0.8, abs=0.1)
    assert LoopedRegressor().fit(x, y, weights).predict(new).mean() == pytest.approx(0.6, abs=0.2)


def test_a_weight_of_zero_drops_a_row_and_a_classs_weight_multiplies_its_odds():
    x, y = make_classification(80, random_state=0)
    plain = LoopedClassifier().fit(x[:60], y[:60]).predict_proba(x)
    y[60:] = 2
    said = LoopedClassifier().fit(x, y % 2, 7.0 * (y < 2)).predict_proba(x)
    assert np.array_equal(said, plain)
    assert not LoopedClassifier().fit(x, y, y < 2).predict_proba(x)[:, 2].any()
    said = LoopedClassifier().fit(x[:60], y[:60], 1 + 2 * y[:60]).predict_proba(x)
    np.testing.assert_allclose(said[:, 1] / said[:, 0], 3 * plain[:, 1] / plain[:, 0])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], "is -1 in row 1"),
        ([np.nan, 1], "is nan in row 0"),
        ([0, 0], "zero in every row"),
        ([1], "each of the 2 rows"),
        (["a", "b"], "must hold numbers"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(LoopfoldError, match=message):
        LoopedRegressor().fit([[1], [2]], [0, 1], weights)


def test_importances_are_those_of_the_given_columns():
    x, y = frame(400, 0)
    x.insert(0, "shop", [f"shop {n % 50}" for n in range(400)])
    fitted = LoopedClassifier().fit(x, y)
    shares = dict(zip(x, fitted.feature_importances_, strict=True))
    assert sum(shares.values()) == pytest.approx(1) and shares["empty"] == shares["constant"] == 0
    assert min(shares["plan"], shares["joined"]) > 0.3 and shares["shop"] + shares["spend"] < 0.05
    x, y = make_friedman1(400, random_state=0)
    shares = LoopedRegressor().fit(x, y).feature_importances_
    assert shares.argmax() == 3 and shares[:5].min() > 5 * shares[5:].max()
    assert not hasattr(LoopedRegressor(), "feature_importances_")


@pytest.mark.parametrize("kind", [LoopedClassifier, LoopedRegressor])
@pytest.mark.parametrize(("rows", "seed"), [(400, 3), (3000, 1)])
def test_a_single_positive_row_has_importances(kind, rows, seed):
    x = np.random.default_rng(seed).normal(size=(rows, 3))
    fitted = kind(permutations=1, random_state=seed).fit(x, x[:, 1] == x[:, 1].max())
    assert fitted.feature_importances_.sum() == pytest.approx(1)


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
