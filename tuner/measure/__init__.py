"""All that needs a GPU to judge a kernel: the reference, certification, timing and the baseline."""
