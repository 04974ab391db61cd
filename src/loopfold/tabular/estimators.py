"""`LoopedClassifier` and `LoopedRegressor`"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from loopfold.config.records import to_plain
from loopfold.config.stage import MAX_LOOPS
from loopfold.errors import LoopfoldError, require, require_range
from loopfold.interop.load import as_kind, open_model
from loopfold.models.folder import read_config, with_weights
from loopfold.tabular.columns import Column, Dialect, count_coded, encode, frame_columns, reading_of
from loopfold.tabular.ensemble import Ensemble, in_own_order
from loopfold.tabular.learner import Array, TableLearner
from loopfold.tabular.options import MAX_PERMUTATIONS, PERMUTATIONS

log = logging.getLogger(__name__)

MAX_CLASSES = 500
SHIPPED_LEARNER = Path(__file__).with_name("weights")


class _WrongType(LoopfoldError, TypeError):
    """A LoopfoldError that is also the TypeError which scikit-learn's users expect."""


@contextmanager
def _as_our_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise LoopfoldError(str(error)) from None
    except TypeError as error:
        raise _WrongType(str(error)) from None


class _Looped(BaseEstimator):
    """`fit` stores only plain data, weights included, so that a pickle outlives a release."""

    def __init__(
        self,
        *,
        loops: int | None = None,
        permutations: int = PERMUTATIONS,
        random_state: int | np.random.RandomState | None = 0,
        model: str | os.PathLike[str] | None = None,
    ) -> None:
        self.loops, self.permutations = loops, permutations
        self.random_state, self.model = random_state, model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_state")

    def _read_examples(self, X: Any, y: Any) -> tuple[dict[str, Any], np.ndarray]:
        """The fitted state without its targets, and `y` as an array."""
        self.__dict__.pop("_state", None)
        self._check_settings()
        folder = Path(self.model or SHIPPED_LEARNER)
        learner = as_kind(
            open_model(folder, loops=self.loops and int(self.loops)), TableLearner, folder
        )
        columns = self._columns(X, reset=True)
        require(y is not None, "this estimator requires y to be passed, but the target y is None")
        with _as_our_errors():
            y = column_or_1d(_as_given(y), warn=True)
            check_consistent_length(columns[0].cells, y)
            seed = int(check_random_state(self.random_state).randint(1 << 31))
        require(y.dtype.kind not in "mM", "y holds dates or durations; give them as numbers")
        gaps = pd.isna(y)
        require(not gaps.any(), f"y contains NaN or None, first in row {gaps.argmax()}; drop it")
        dialect = Dialect.common_to(columns)
        readings = [reading_of(column, dialect) for column in columns]
        for column, reading in zip(columns, readings, strict=True):
            if len(reading["counts"]) == len(y) > 2:
                log.warning(
                    "The column %r is not used: it is text that never repeats.", column.name
                )
        return {
            "config": to_plain(learner.config),
            "weights": {name: value.numpy() for name, value in learner.state_dict().items()},
            "readings": readings,
            "x": encode(columns, readings),
            "seed": seed,
        }, y

    def _keep(self, state: dict[str, Any], y: Array) -> Self:
        x, y = in_own_order(state["x"], y)
        self._state: dict[str, Any] = state | {"x": x, "y": y}
        return self

    def _read_new(self, X: Any) -> tuple[Ensemble, Array]:
        check_is_fitted(self)
        self._check_settings()
        state, source = self._state, Path("this estimator")
        columns = self._columns(X, reset=False)
        new = encode(columns, state["readings"])
        weights = {name: torch.tensor(value) for name, value in state["weights"].items()}
        learner = with_weights(TableLearner, read_config(state["config"], source), weights, source)
        loops = None if self.loops is None else int(self.loops)
        x, y, seed = state["x"], state["y"], state["seed"]
        coded = count_coded(state["readings"])
        return Ensemble(learner, x, y, loops, int(self.permutations), seed, coded), new

    def _columns(self, X: Any, reset: bool) -> list[Column]:
        with _as_our_errors():
            X = X.to_pandas() if hasattr(X, "to_pandas") else X  # from Arrow or Polars
            X = X if isinstance(X, pd.DataFrame) and X.size else _as_array(X)
            validate_data(self, X, reset=reset, skip_check_array=True)
        return frame_columns(pd.DataFrame(X))

    def _check_settings(self) -> None:
        _require_count("loops", 1 if self.loops is None else self.loops, MAX_LOOPS)
        _require_count("permutations", self.permutations, MAX_PERMUTATIONS)


def _require_count(name: str, value: Any, most: int) -> None:
    require(isinstance(value, Integral), f"{name} must be a whole number, not {value!r:.40}")
    require_range(name, value, 1, most)


def _as_given(values: Any) -> Any:
    """Keeps each cell's type. numpy makes mixed lists text, and nullable integers floats."""
    if isinstance(values, np.ma.MaskedArray):
        return np.array(values.tolist(), object)  # with None for what is masked
    is_extended = isinstance(values, pd.Series) and not isinstance(values.dtype, np.dtype)
    return np.array(values, object) if is_extended or isinstance(values, list | tuple) else values


def _as_array(X: Any) -> np.ndarray:
    return check_array(_as_given(X), dtype=None, ensure_all_finite=False)


class LoopedClassifier(ClassifierMixin, _Looped):
    """Classifies the rows of a table by reading examples, with no training or tuning.

    Takes arrays and data frames with numbers, categories, dates and gaps. More `loops` (by default
    as the learner's layout says) and more `permutations` take longer, and may predict better.
    `random_state` draws the samples of a large table, and `model` is a folder from `train table`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Keeps the examples."""
        state, labels = self._read_examples(X, y)
        if labels.dtype == object and not isinstance(labels[0], str):
            labels = pd.Series(labels).infer_objects().to_numpy()
        with _as_our_errors():
            if not isinstance(getattr(y, "dtype", None), pd.CategoricalDtype):
                check_classification_targets(labels)
            self.classes_, codes = np.unique(labels, return_inverse=True)
        require_range("the number of classes", len(self.classes_), 1, MAX_CLASSES)
        return self._keep(state, codes.astype(float))

    def predict_proba(self, X: Any) -> Array:
        """[rows, classes], in the order of `classes_`."""
        ensemble, new = self._read_new(X)
        return ensemble.probabilities(new, len(self.classes_))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class LoopedRegressor(RegressorMixin, _Looped):
    """Predicts a number for each row of a table. The settings are `LoopedClassifier`'s."""

    def fit(self, X: Any, y: Any) -> Self:
        """Keeps the examples."""
        state, targets = self._read_examples(X, y)
        with _as_our_errors():
            targets = check_array(targets, dtype=np.float64, ensure_2d=False, input_name="y")
        return self._keep(state, targets)

    def predict(self, X: Any) -> Array:
        """The mean of each row's distribution."""
        return self._distribution(X, [0.5])[0]

    def predict_quantiles(self, X: Any, quantiles: Any = (0.1, 0.5, 0.9)) -> Array:
        """[rows, quantiles]. The default's first and last bound an 80% interval."""
        return self._distribution(X, quantiles)[1]

    def _distribution(self, X: Any, quantiles: Any) -> tuple[Array, Array]:
        with _as_our_errors():
            levels = np.array(quantiles, float).ravel()
        inside = len(levels) and ((levels > 0) & (levels < 1)).all()
        require(inside, f"quantiles must lie between 0 and 1, not {quantiles!r:.60}")
        ensemble, new = self._read_new(X)
        return ensemble.distribution(new, levels)
