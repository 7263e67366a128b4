"""Stored kernels against their rivals, as tables and charts."""
