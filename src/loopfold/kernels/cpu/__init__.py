"""The native kernel: its C++ source, and the calls into it."""
