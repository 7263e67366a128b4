"""Where a model's layers are read from: a config, the headers of a checkpoint, or PyTorch's modules."""
