"""A mock GPU whose kernels are computed on the CPU, from nothing but the addresses that they are launched with."""

import ctypes
from functools import cache

import torch
from mock_gpu import MockedLibrary, MockGpu, invented
from torch.nn import functional

from gemmsmith import Function
from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.torch.placement import wanted
from gemmsmith.tuner.epilogue.pytorch import evaluate, sums_of
from gemmsmith.tuner.manifest.format import Formula, Launch, Path, Word
from gemmsmith.tuner.manifest.kernel import Entry, Kernel
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.workload.arguments import arguments_of, arrays_of, output_arguments, projection_names

ACTIVATIONS = {
    "none": lambda h: h,
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda h: functional.gelu(h, approximate="tanh"),
}
_workloads = []


@cache
def kernel_for(w):
    """Its words are the workload's place in `_workloads`, M, the call's `types`, each array, and each number."""
    words = [Word(value=Formula(constant=len(_workloads))), Word(value=Formula(terms=((1, 1),))), Word(scalar="types")]
    words += [Word(buffer=name) for name in arrays_of(w)]
    words += [Word(scalar=slot) for slot in w.epilogue_graph.number_slots.values()]
    _workloads.append(w)
    launch = Launch(function="gemm", blocks=Formula(constant=1), threads=32, words=words)
    paths = (Path(m_multiple=1, launches=[launch]),)
    alignment = {name: array.alignment for name, array in arrays_of(w).items()} | {"workspace": 16}
    made = invented(0, id=w.id, workload=w, paths=paths, alignment=alignment, workspace_bytes=Formula(constant=64))
    return Kernel(made.manifest, made.cubin, "")


def function_for(w, spans=((1, 8192, 1.2),)):
    spans = [Span(arch="sm_90", min_m=low, max_m=high, kernel_id=w.id, speedup=speedup) for low, high, speedup in spans]
    return Function(w.default_name, [Entry(kernel_for(w), w.max_m)], spans)


def bundle_for(model, **options):
    """What `tune` would obtain."""
    return {site.workload.default_name: function_for(site.workload, **options) for site in wanted(model)}


class ComputingGpu(MockGpu):
    """`launches` has the workload of each."""

    def _record(self, image, name, config, parameters):
        index, m, types = (ctypes.c_int64 * 3).from_address(parameters[0])
        w = _workloads[index].replace(m=m)
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            given, own = arrays_at(w, parameters[0] + 24, types)
            for name in ("b", "bias")[: w.separate_weights * (1 + w.bias)]:
                given[name] = torch.cat(
                    [given.pop(argument) for argument in projection_names(name, len(w.projections))], -1
                )
            inputs = {name: array for name, array in given.items() if name not in ("d", "d1", "d2")}
            store(w, given, own, (_experts if w.top_k else _product)(w, own, **inputs))
        self.launches.append(w)


class ComputingLibrary(ComputingGpu, MockedLibrary):
    """With a C launcher of kernels from `kernel_for`."""


def arrays_at(w, words, types, skipped=()):
    """A launch's standard arrays; and the epilogue's own arrays and numbers, by the names that it gives them."""
    arguments, numbers, given, own = arguments_of(w), w.epilogue_graph.number_slots, {}, {}
    for argument, address in zip(arguments, (ctypes.c_int64 * len(arguments)).from_address(words), strict=True):
        if argument.tensor:
            own[argument.keyword] = _tensor(address, argument.array(w), None)
        elif argument.name in skipped:
            given[argument.name] = address
        else:
            given[argument.name] = _tensor(address, argument.array(w), _other_type(argument, w, types))
    values = (ctypes.c_double * len(numbers)).from_address(words + 8 * len(arguments))
    return given, own | dict(zip(numbers, values, strict=True))


def store(w, given, own, results):
    """`results` has D, and any further output."""
    outputs = [given[argument.name] for argument in output_arguments(w) if not argument.tensor]
    columns = results.pop("d").split([output.shape[-1] for output in outputs], -1)
    for output, values in [*zip(outputs, columns, strict=True), *((own[name], results[name]) for name in results)]:
        limit = torch.finfo(output.dtype).max if output.dtype.itemsize == 1 else torch.inf
        output.copy_(values.clamp(-limit, limit))


def _other_type(argument, w, types):
    return argument.alternative.dtype(w) if argument.alternative and types & argument.alternative.bit else None


def _tensor(address, array, other_type):
    dtype = getattr(torch, other_type or DTYPES[array.dtype].array)
    count = 1 + sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(array.shape, array.strides)


def _product(w, own, a, b, bias=0):
    return finished(w, own, a.float() @ b.float() + bias)


def finished(w, own, h):
    if not w.epilogue:
        return {"d": _activated(w, h)}
    return {name: value.clone() for name, value in evaluate(w.written_graph, sums_of(h, w.gate), own).items()}


def _activated(w, h):
    if w.gate == "none":
        return ACTIVATIONS[w.activation](h)
    gate, up = (h[:, : w.n], h[:, w.n :]) if w.gate == "halves" else (h[:, 0::2], h[:, 1::2])
    if w.activation == "swiglu_oai":
        gate = gate.clamp(max=7)
        return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)
    return ACTIVATIONS[w.activation](gate) * up


def _experts(w, own, a, b, ids, weights, down, bias=None, down_bias=None):
    d = torch.zeros(a.shape)
    for expert in range(w.groups):
        h = _product(w, own, a, b[expert], bias[expert] if w.bias else 0)["d"] @ down[expert].float()
        d += (h + (down_bias[expert] if w.bias else 0)) * (weights * (ids == expert)).sum(1, keepdim=True)
    return {"d": d}
