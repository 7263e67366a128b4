"""Workloads from users' files."""
