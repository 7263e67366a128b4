"""Calls of kernels from PyTorch: eagerly, and as custom operators for tracers."""
