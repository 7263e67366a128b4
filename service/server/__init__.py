"""Puts the features together as one application, and runs it."""
