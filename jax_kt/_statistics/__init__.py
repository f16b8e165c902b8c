"""Statistics that know nothing of kernels."""
