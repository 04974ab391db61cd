"""The command: flags in, one call, results out."""
