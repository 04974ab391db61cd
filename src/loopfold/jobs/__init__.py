"""Only for pickles of release 1, which name `loopfold.jobs.estimators`."""
