"""Bundles on the server: which kernels they hold, and their archives."""
