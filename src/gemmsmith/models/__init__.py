"""The one description of a model: from configs, checkpoints and modules to layers, and to the functions that they need.

    sources/       read a config, a checkpoint's headers or a PyTorch module
    description    gives a checkpoint's `Layer`s, each with its role (`names`) and how it is stored (`formats`)
    sharding       divides them among GPUs, and joins those that read one input
    workloads      says which workload multiplies a layer, or several that are fused, or one that is quantised
    for_torch ...  each lists the functions that one engine asks for, and `for_any` those of a program of the user's own
    reader         chooses among those by `--for`, and names the rows

`import`, `lock` and `tune` start at `reader`. `gemmsmith.torch` has the modules themselves, so it uses
`sources.modules` and `workloads`. Importing the package does not import PyTorch.
"""
