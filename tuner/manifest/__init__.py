"""The format that both launchers read."""
