"""The dashboard: server-rendered pages over the same store as the API."""
