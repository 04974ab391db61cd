"""In-context learners of function classes, as in the looped paper."""
