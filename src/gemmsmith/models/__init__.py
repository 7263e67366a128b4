"""A model's layers as workloads, from its config.json or from the headers of its checkpoint."""
