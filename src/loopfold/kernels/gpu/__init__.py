"""The CUDA path. Only `expert_kernels` imports Triton, so it is imported on first use."""
