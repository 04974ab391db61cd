"""The scikit-learn estimators that predict with a pretrained table learner."""

from __future__ import annotations  # so that help() shows the aliases' names

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from loopfold.config.options import LoadedModel, ModelSource, PathLike
from loopfold.config.records import convert, to_plain
from loopfold.config.stage import MAX_LOOPS
from loopfold.errors import LoopfoldError, require, require_range
from loopfold.interop.load import open_model
from loopfold.models.folder import with_weights
from loopfold.models.migrate import migrate_estimator
from loopfold.models.stored import read_config
from loopfold.tabular.bases import Array
from loopfold.tabular.columns import (
    Dialect,
    count_coded,
    encode,
    encode_frame,
    feature_sources,
    frame_columns,
    infer_spec,
)
from loopfold.tabular.ensemble import Ensemble, Examples, Settings, canonical_order
from loopfold.tabular.importance import importances
from loopfold.tabular.learner import TableLearner
from loopfold.tabular.options import MAX_PERMUTATIONS, PERMUTATIONS

log = logging.getLogger(__name__)

MAX_CLASSES = 500
SHARPENING = 1.25  # telling each class from the rest, and then normalising, is underconfident
SHIPPED_LEARNER = Path(__file__).with_name("weights")
_DERIVED = "_cached", "_shares"  # the attributes that an estimator can make again from its state

Rows = ArrayLike | Sequence[Sequence[object]]  # data frames are array-like
Targets = ArrayLike | Sequence[object]


class _WrongType(LoopfoldError, TypeError):
    """This LoopfoldError is also the TypeError that scikit-learn's users expect."""


@contextmanager
def _as_loopfold_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise LoopfoldError(str(error)) from None
    except TypeError as error:
        raise _WrongType(str(error)) from None


class _Looped(BaseEstimator):
    """Both estimators pickle only plain data, so that a pickle is small and outlives a release."""

    _cached: Ensemble | None = None
    _shares: tuple[Settings, Array] | None = None  # the importances, once they are asked for

    def __init__(
        self,
        *,
        loops: int | None = None,
        permutations: int = PERMUTATIONS,
        random_state: int | np.random.RandomState | None = 0,
        model: PathLike | LoadedModel | None = None,
    ) -> None:
        """Makes an estimator that is not fitted yet.

        Args:
            loops: The passes through the looped blocks, by default as in the learner's layout.
            permutations: How many runs to average. More take longer, and may predict better.
            random_state: The seed of the trees that choose the examples for each new row.
            model: A learner from `loopfold train table`, or its folder. By default it is ours.
        """
        self.loops, self.permutations = loops, permutations
        self.random_state, self.model = random_state, model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {name: one for name, one in super().__getstate__().items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_estimator(state))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_state")

    def _read_examples(self, X: Rows, y: Targets) -> tuple[dict[str, Any], np.ndarray]:
        """Returns the fitted state without its targets, and `y` as an array."""
        for name in ("_state", *_DERIVED):
            self.__dict__.pop(name, None)
        self._check_params()
        source = convert(ModelSource, self.model or SHIPPED_LEARNER, "model")
        learner = open_model(source, TableLearner, loops=self.loops and int(self.loops))
        columns = frame_columns(self._frame(X, reset=True))
        require(y is not None, "this estimator requires y to be passed, but the target y is None")
        with _as_loopfold_errors():
            targets = column_or_1d(_as_given(y), warn=True)
            check_consistent_length(columns[0].cells, targets)
            seed = int(check_random_state(self.random_state).randint(1 << 31))
        require(targets.dtype.kind not in "mM", "y holds dates or durations; give them as numbers")
        gaps = pd.isna(targets)
        require(not gaps.any(), f"y contains NaN or None, first in row {gaps.argmax()}; drop it")
        dialect = Dialect.common_to(columns)
        specs = [infer_spec(column, dialect) for column in columns]
        for name, spec in zip((column.name for column in columns), specs, strict=True):
            if len(spec["counts"]) == len(targets) > 2:
                log.warning("The column %r is not used: it is text that never repeats.", name)
        return {
            "config": to_plain(learner.config),
            "weights": {name: value.numpy() for name, value in learner.state_dict().items()},
            "readings": specs,
            "x": encode(columns, specs),
            "sample_weight": None,
            "seed": seed,
            "leaves": True,
            "sharpening": SHARPENING,
        }, targets

    def _keep(self, state: dict[str, Any], y: Array, sample_weight: ArrayLike | None) -> Self:
        """Stores the examples that have weight, and lets the learner read them."""
        kept = {"x": state["x"], "y": y}
        if sample_weight is not None:
            weights = checked_weights(sample_weight, len(y), "sample_weight")
            kept = {name: one[weights > 0] for name, one in kept.items()}
            if np.ptp(weights := weights[weights > 0]):
                kept["sample_weight"] = weights
        order = canonical_order(*kept.values())
        self._state: dict[str, Any] = state | {name: one[order] for name, one in kept.items()}
        self._ensemble()
        return self

    @property
    def feature_importances_(self) -> Array:
        """[columns]: each column's share of the change in predictions when it is shuffled.

        The shares add up to 1, unless no column matters. They are measured on a sample of the
        examples when first asked for. Columns that say the same thing divide their share.
        """
        check_is_fitted(self)
        settings = self._settings()
        if self._shares is None or self._shares[0] != settings:
            count = self.n_features_in_
            self._shares = settings, self._importances(np.arange(count), count)
        return self._shares[1].copy()

    def _importances(self, groups: np.ndarray, count: int) -> Array:
        """Returns the importance of `count` groups of columns, given each column's group."""
        sources = groups[feature_sources(self._state["readings"])]
        return importances(self._learner(), self._examples(), self._settings(), sources, count)

    def _read_new(self, X: Rows) -> tuple[Ensemble, Array]:
        check_is_fitted(self)
        new = encode_frame(self._frame(X, reset=False), self._state["readings"])
        return self._ensemble(), new

    def _ensemble(self) -> Ensemble:
        """Returns the ensemble, which is made anew after unpickling or `set_params`."""
        ensemble, settings = self._cached, self._settings()
        if ensemble is None or ensemble.settings != settings:  # threads that race make equal ones
            ensemble = self._cached = Ensemble(self._learner(), self._examples(), settings)
        return ensemble

    def _learner(self) -> TableLearner:
        state, source = self._state, Path("this estimator")
        weights = {name: torch.tensor(value) for name, value in state["weights"].items()}
        return with_weights(TableLearner, read_config(state["config"], source), weights, source)

    def _examples(self) -> Examples:
        state, classes = self._state, len(getattr(self, "classes_", ()))
        coded = count_coded(state["readings"])
        return Examples(state["x"], state["y"], state["sample_weight"], classes, coded)

    def _settings(self) -> Settings:
        self._check_params()
        state, loops = self._state, None if self.loops is None else int(self.loops)
        return Settings(
            loops, int(self.permutations), state["seed"], state["leaves"], state["sharpening"]
        )

    def _frame(self, X: Rows, reset: bool) -> pd.DataFrame:
        with _as_loopfold_errors():
            X = X.to_pandas() if hasattr(X, "to_pandas") else X  # from Arrow or Polars
            if not (isinstance(X, pd.DataFrame) and X.size):
                X = check_array(_as_given(X), dtype=None, ensure_all_finite=False)
            validate_data(self, X, reset=reset, skip_check_array=True)
        return pd.DataFrame(X)

    def _check_params(self) -> None:
        _require_count("loops", 1 if self.loops is None else self.loops, MAX_LOOPS)
        _require_count("permutations", self.permutations, MAX_PERMUTATIONS)


def checked_weights(values: ArrayLike, rows: int, name: str) -> Array:
    """Returns one weight for each row, scaled so that the largest is 1."""
    try:
        weights = np.asarray(values).astype(float)
    except (TypeError, ValueError):
        raise LoopfoldError(f"{name} must hold numbers") from None
    require(
        weights.shape == (rows,),
        f"{name} must have one weight for each of the {rows:,} rows, not the shape {weights.shape}",
    )
    wrong = ~np.isfinite(weights) | (weights < 0)
    require(
        not wrong.any(),
        f"{name} is {weights[wrong.argmax()]:g} in row {wrong.argmax()}; a weight must be a finite "
        "number that is not negative",
    )
    require(weights.any(), f"{name} is zero in every row; give some rows a positive weight")
    return weights / weights.max()


def _require_count(name: str, value: int, most: int) -> None:
    require(isinstance(value, Integral), f"{name} must be a whole number, not {value!r:.40}")
    require_range(name, value, 1, most)


def _as_given(values: Any) -> Any:
    """Keeps each cell's type, where numpy would make mixed lists text and nullable ints floats."""
    if isinstance(values, np.ma.MaskedArray):
        return np.array(values.tolist(), object)  # with None for what is masked
    is_extended = isinstance(values, pd.Series) and not isinstance(values.dtype, np.dtype)
    return np.array(values, object) if is_extended or isinstance(values, list | tuple) else values


class LoopedClassifier(ClassifierMixin, _Looped):
    """Classifies the rows of a table by reading examples, with no training or tuning.

    It is a scikit-learn estimator. X is an array or a data frame, whose columns may hold numbers,
    categories, dates and missing values.
    """

    def fit(self, X: Rows, y: Targets, sample_weight: ArrayLike | None = None) -> Self:
        """Reads the rows X [rows, columns] and their classes y [rows], and returns self.

        There may be up to 500 classes, and `classes_` then lists them in sorted order.
        `sample_weight` [rows] says how much each row counts, and a row with 0 is left out. Only
        the ratios matter, so a weight of 2 is not the same as a second copy.
        """
        state, labels = self._read_examples(X, y)
        if labels.dtype == object and not isinstance(labels[0], str):
            labels = pd.Series(labels).infer_objects().to_numpy()
        with _as_loopfold_errors():
            if not isinstance(getattr(y, "dtype", None), pd.CategoricalDtype):
                check_classification_targets(labels)
            self.classes_, codes = np.unique(labels, return_inverse=True)
        require_range("the number of classes", len(self.classes_), 1, MAX_CLASSES)
        return self._keep(state, codes.astype(float), sample_weight)

    def predict_proba(self, X: Rows) -> Array:
        """Returns the probabilities [rows, classes] of X's rows, in the order of `classes_`."""
        ensemble, new = self._read_new(X)
        return ensemble.probabilities(new)

    def predict(self, X: Rows) -> np.ndarray:
        """Returns the likeliest class of each row of X, which has the columns given to `fit`."""
        likeliest = self.predict_proba(X).argmax(1)  # first, since it checks for a fit
        return self.classes_[likeliest]


class LoopedRegressor(RegressorMixin, _Looped):
    """Predicts a number for each row of a table by reading examples, with no training or tuning.

    It is a scikit-learn estimator. X is an array or a data frame, whose columns may hold numbers,
    categories, dates and missing values.
    """

    def fit(self, X: Rows, y: Targets, sample_weight: ArrayLike | None = None) -> Self:
        """Reads the rows X [rows, columns] and their numbers y [rows], and returns self.

        `sample_weight` [rows] says how much each row counts, and a row with 0 is left out. Only
        the ratios matter, so a weight of 2 is not the same as a second copy.
        """
        state, targets = self._read_examples(X, y)
        with _as_loopfold_errors():
            targets = check_array(targets, dtype=np.float64, ensure_2d=False, input_name="y")
        return self._keep(state, targets, sample_weight)

    def predict(self, X: Rows) -> Array:
        """Returns the predicted mean of each row of X, which has the columns given to `fit`."""
        return self._distribution(X, [0.5])[0]

    def predict_quantiles(self, X: Rows, quantiles: ArrayLike = (0.1, 0.5, 0.9)) -> Array:
        """Returns the predicted quantiles [rows, quantiles] of X's rows.

        `quantiles` lie between 0 and 1. The default's first and last bound an 80% interval.
        """
        return self._distribution(X, quantiles)[1]

    def _distribution(self, X: Rows, quantiles: ArrayLike) -> tuple[Array, Array]:
        with _as_loopfold_errors():
            levels = np.array(quantiles, float).ravel()
        inside = len(levels) and ((levels > 0) & (levels < 1)).all()
        require(inside, f"quantiles must lie between 0 and 1, not {quantiles!r:.60}")
        ensemble, new = self._read_new(X)
        return ensemble.distribution(new, levels)


Estimator = LoopedClassifier | LoopedRegressor
