"""Finds the best kernels: Optuna for each M, and the survey between them."""
