"""The table learner: its prior, its weights, the estimators and `loopfold table`."""
