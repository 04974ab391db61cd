"""Models that train on short problems and solve long ones."""
