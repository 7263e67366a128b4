"""Bundles on the server, and the lock files and cache that pin them on a client."""
