"""From a schedule to a cubin: the templates, their CUDA files, and the compiler."""
