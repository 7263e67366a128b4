"""The epilogue, which turns a GEMM's accumulators into outputs, as a graph; and all that is derived from it."""
