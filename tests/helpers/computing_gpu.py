"""A mock GPU whose kernels are computed on the CPU, from nothing but the addresses that they are launched with."""

import ctypes
from functools import cache

import torch
from mock_gpu import MockGpu, invented
from torch.nn import functional

from gemmsmith import Function
from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.torch.placement import wanted
from gemmsmith.tuner.manifest.format import Formula, Launch, Path, Word
from gemmsmith.tuner.manifest.kernel import Entry, Kernel
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.workload.arguments import ARGUMENTS, arrays_of, outputs_of, projection_names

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
    """Its words are the workload's place in `_workloads`, M, the call's `types`, and each array."""
    words = [Word(value=Formula(constant=len(_workloads))), Word(value=Formula(terms=((1, 1),))), Word(scalar="types")]
    words += [Word(buffer=name) for name in arrays_of(w)]
    _workloads.append(w)
    launch = Launch(function="gemm", blocks=Formula(constant=1), threads=32, words=words)
    paths = (Path(m_multiple=1, launches=[launch]),)
    made = invented(0, id=w.id, workload=w, paths=paths, workspace_bytes=Formula(constant=64))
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
        arrays = arrays_of(w)
        addresses = dict(zip(arrays, (ctypes.c_int64 * len(arrays)).from_address(parameters[0] + 24), strict=True))
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            given = {
                argument.name: _tensor(addresses[argument.name], arrays[argument.name], _other_type(argument, w, types))
                for argument in ARGUMENTS
                if argument.name in arrays
            }
            outputs = [given.pop(name) for name in outputs_of(w)]
            for name in ("b", "bias")[: w.separate_weights * (1 + w.bias)]:
                given[name] = torch.cat(
                    [given.pop(argument) for argument in projection_names(name, len(w.projections))], -1
                )
            store(outputs, (_experts if w.top_k else _product)(w, **given))
        self.launches.append(w)


def store(outputs, d):
    for output, columns in zip(outputs, d.split([output.shape[-1] for output in outputs], -1), strict=True):
        output.copy_(columns)


def _other_type(argument, w, types):
    return argument.alternative.dtype(w) if argument.alternative and types & argument.alternative.bit else None


def _tensor(address, array, other_type):
    dtype = getattr(torch, other_type or DTYPES[array.dtype].array)
    count = 1 + sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(array.shape, array.strides)


def _product(w, a, b, bias=0):
    h = a.float() @ b.float() + bias
    if w.gate == "none":
        return ACTIVATIONS[w.activation](h)
    gate, up = (h[:, : w.n], h[:, w.n :]) if w.gate == "halves" else (h[:, 0::2], h[:, 1::2])
    if w.activation == "swiglu_oai":
        gate = gate.clamp(max=7)
        return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)
    return ACTIVATIONS[w.activation](gate) * up


def _experts(w, a, b, ids, weights, down, bias=None, down_bias=None):
    d = torch.zeros(a.shape)
    for expert in range(w.groups):
        h = _product(w, a, b[expert], bias[expert] if w.bias else 0) @ down[expert].float()
        d += (h + (down_bias[expert] if w.bias else 0)) * (weights * (ids == expert)).sum(1, keepdim=True)
    return d
