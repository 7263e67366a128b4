"""The typed client, and what a build keeps on its side: the lock file and the cache."""
