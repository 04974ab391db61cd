"""The commands that serve every kind of model."""
