"""Foreign checkpoints as our models. Each family is a config and a mapping of keys."""
