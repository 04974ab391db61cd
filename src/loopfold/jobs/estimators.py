"""Gives the estimators the names under which some stored pickles look for them."""

from loopfold.tabular.estimators import LoopedClassifier, LoopedRegressor

__all__ = ["LoopedClassifier", "LoopedRegressor"]
