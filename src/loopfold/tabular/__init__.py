"""Pretrains the table learner, and predicts with it in the estimators and `loopfold table`."""
