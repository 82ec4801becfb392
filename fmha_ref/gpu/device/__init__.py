"""A real GPU, through HIP's module API or the CUDA driver API that it mirrors."""
