"""The database: its tables, blobs, queue and registry of workers."""
