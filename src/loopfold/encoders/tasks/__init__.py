"""An encoder's tasks: from rows to inputs, and from logits to losses, answers and scores."""
