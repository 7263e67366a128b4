"""A bundle: named functions with their kernels, as files that a build can pin."""
