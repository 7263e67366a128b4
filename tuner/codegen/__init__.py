"""From a schedule to a cubin: the kernel templates, their CUDA files, and the compiler."""
