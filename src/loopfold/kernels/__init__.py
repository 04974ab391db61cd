"""Fast paths for CPUs and GPUs, each beside the plain PyTorch that defines it."""
