"""`loopfold compare`: entries, their sizes, their learning rates, their runs and their ranking."""
