from loopfold.tabular.estimators import LoopedClassifier, LoopedRegressor

__all__ = ["LoopedClassifier", "LoopedRegressor"]
