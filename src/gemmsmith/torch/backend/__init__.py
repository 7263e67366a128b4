"""`torch.compile(model, backend="gemmsmith")`, which docs/compile.md describes.

Inductor is handed a graph in which GEMMs and their neighbours have become calls of tuned functions:

    gemms, norms  find the GEMMs, join those that share an input, and see which norms can wait until after them
    quantising    has the GEMM before quantise an FP8 GEMM's input
    tracing       follows each GEMM's result through the graph, as an expression of its row and column
    fusions       chooses the values that the kernel stores, and so the workload
    judge         gets the function, compares it with the nodes that it would replace, and races it against them
    selection     tries a smaller fusion for each that fails, and then rewrites the graph
"""
