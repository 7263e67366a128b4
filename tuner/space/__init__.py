"""The legal schedules of a workload, in the cost model's order."""
