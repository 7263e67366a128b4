"""`from_pretrained`: a transformers checkpoint, quantised or not, straight onto tuned kernels."""
