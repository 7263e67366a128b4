"""Stored kernels, their measurements, and which is best."""
