"""From a schedule to a cubin: the skeletons, their CUDA files, and the compiler."""
