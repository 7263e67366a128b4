"""Models: the layers of a file that were submitted together, each with the job that tunes it."""
