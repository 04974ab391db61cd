"""Stored pickles of estimators may name this package, so it must exist."""
