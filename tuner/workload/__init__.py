"""What is asked for: a workload's fields, operands, arguments and identity."""
