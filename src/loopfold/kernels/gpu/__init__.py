"""The CUDA path. Modules named `*_kernels` import Triton, so they are imported on first use."""
