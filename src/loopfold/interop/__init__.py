"""Other projects' checkpoints. Each is a config and a key mapping."""
