"""What `make gpu` runs. `__main__` has the order, and the other modules have the measures."""
