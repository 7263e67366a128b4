"""Jobs: a request to tune one function, from submission to dispatch."""
