"""The expert product: a plain reference, a portable path and a native one behind one function."""
