"""Verifies and times kernels. Only the child process that owns a GPU imports this."""
