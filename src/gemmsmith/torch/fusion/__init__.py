"""One call for q, k and v; for gate, up and their activation; and for a layer and the activation after it.

What may be fused is read from the source of the module that calls the layers, and a copy of its `forward` makes the one
call where it made the first. So a result lives in a local variable, and nothing is remembered from call to call.
"""
