"""The trunk and its parts, as PyTorch modules. None of them keeps state between calls."""
