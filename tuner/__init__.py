"""From a workload to its best kernel. Knows no HTTP and no database."""
