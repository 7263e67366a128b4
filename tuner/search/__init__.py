"""Finds the best kernels: an Optuna search at each tuned M, and a sweep over the values between them."""
