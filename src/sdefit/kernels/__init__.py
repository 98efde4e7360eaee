"""Kernels, the feature basis, and the threads and devices that evaluate them."""
