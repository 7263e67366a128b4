"""`ComputingGpu` with quantised kernels. Its `pack` follows `pack.cuh`, and its GEMMs know weights by their bytes."""

import ctypes
from contextlib import contextmanager, nullcontext
from functools import cache

import numpy as np
import pytest
import torch
from computing_gpu import ComputingGpu, _product, _tensor, _workloads, arrays_at, kernel_for, store
from quantised_checkpoints import E2M1
from threadpoolctl import threadpool_limits

from gemmsmith import Function
from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.codegen.source import SUM_SHIFT
from gemmsmith.tuner.manifest.format import Formula, Launch, Pack, Word
from gemmsmith.tuner.manifest.kernel import Entry, Kernel
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.workload.arguments import Array
from gemmsmith.tuner.workload.packing import packed_bytes, packing_of

_packed = {}  # [groups, k, n] in f32, with the columns in their packed order, by the bytes that `pack` made


def function_for(w):
    span = Span(arch="sm_90", min_m=1, max_m=8, kernel_id=w.id, speedup=0.9)
    return Function(w.default_name, [Entry(packing_kernel_for(w), w.max_m)], [span])


@cache
def packing_kernel_for(w):
    kernel, changes = kernel_for(w), {}
    for operand, prefix, part in zip(("b", "down"), ("", "down_"), w.parts if w.group_size else (), strict=False):
        words = [Word(value=Formula(constant=len(_workloads))), Word(scalar="row_stride"), Word(scalar="k_stride")]
        words += [Word(buffer=name) for name in ("packed", "source", "scales")]
        words += [Word(buffer="zeros" if w.zero_point else None), Word(buffer="order" if w.act_order else None)]
        _workloads.append(part)
        launch = Launch(function="pack", blocks=Formula(constant=1), threads=128, words=words)
        pack = Pack(operand=operand, bytes=Formula(constant=_size(part)), launch=launch)
        changes |= {f"{prefix}pack": pack, f"{prefix}pack_format": packing_of(part).format}
    return Kernel(kernel.manifest.model_copy(update=changes), kernel.cubin, "")


class QuantisedGpu(ComputingGpu):
    def _record(self, image, name, config, parameters):
        index, *words = (ctypes.c_int64 * 8).from_address(parameters[0])
        w = _workloads[index]
        if name == b"pack":
            return _pack(w, *words)
        if w.b_dtype == w.given_a_dtype and w.scale == "none":
            return super()._record(image, name, config, parameters)
        w, types = w.replace(m=words[0]), words[1]
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            given, own = arrays_at(w, parameters[0] + 24, types, skipped=("b", "down") * bool(w.group_size))
            for operand, part in zip(("b", "down"), w.parts, strict=False):
                b = _packed[ctypes.string_at(given[operand], _size(part))] if w.group_size else given[operand]
                if w.group_size and part.gate == "halves":
                    b = torch.cat((b[..., 0::2], b[..., 1::2]), -1)
                given[operand] = _scaled(part, b.float(), given.get(f"{operand}_scale"))
            if w.a_from == "none" and w.scales_a:
                given["a"] = _dequantised(w, given["a"], given["a_scale"])
            first = w, own, given["a"], given["b"][0], given.get("bias", 0)
            store(w, given, own, _layer(w, own, given) if w.top_k else _gemm(*first))
        self.launches.append(w)


def _size(w):
    return packed_bytes(w) * w.groups + 4 * w.k * w.act_order


def _scaled(w, b, scale):
    b = b.reshape(w.groups, w.k, w.b_columns)
    if w.scale == "block":
        return b * scale.repeat_interleave(128, -1).repeat_interleave(128, -2)[..., : w.k, : w.b_columns]
    return b if scale is None else b * scale.reshape(w.groups, 1, -1)


def _dequantised(w, a, scale):
    return a.float() * (scale.repeat_interleave(128, 1)[:, : w.k] if w.scale == "block" else scale.reshape(-1, 1))


def _gemm(w, own, a, b, bias):
    if w.a_from != "none":
        runs = a.float().split(128 if w.scale == "block" else w.k, 1)
        steps = [run.abs().amax(1, keepdim=True) / (127 if w.a_dtype == "s8" else 448) for run in runs]
        rounded = torch.round if w.a_dtype == "s8" else lambda values: values.to(torch.float8_e4m3fn).float()
        a = torch.cat([rounded(run / step) * step for run, step in zip(runs, steps, strict=True)], 1)
    return _product(w, own, a, b, bias)


def _layer(w, own, given):
    d, biases = 0, [given.get(name, [0] * w.groups) for name in ("bias", "down_bias")]
    for expert in range(w.groups):
        h = _gemm(w.up, own, given["a"], given["b"][expert], biases[0][expert])["d"]
        h = _gemm(w.down, {}, h, given["down"][expert], biases[1][expert])["d"]
        d = d + h * (given["weights"] * (given["ids"] == expert)).sum(1, keepdim=True)
    return {"d": d}


def _pack(w, row_stride, k_stride, packed, source, scales, zeros, order):
    n, k, fp4, groups = w.b_columns, w.k // (1 + (w.b_dtype == "e2m1")), w.b_dtype == "e2m1", -(-w.k // w.group_size)
    bits = _tensor(source, Array("u8", (w.groups, n, k), (n * k, row_stride, k_stride), 1), None).long()
    order = _tensor(order, Array("s32", (k,), (1,), 4), None) if order else None
    strides = (n * groups, *((groups, 1) if w.scale_dtype and k_stride == 1 else (1, n)))
    table = Array("u8" if w.scale_dtype else w.given_a_dtype, (w.groups, n, groups), strides, 1)
    tables = [_tensor(address, table, None) for address in (scales, zeros) if address]
    if w.scale_dtype:
        bits = torch.stack([bits % 16, bits // 16], -1).flatten(2) if fp4 else bits
        scale = 2.0 ** (tables[0] - 127.0) if w.scale_dtype == "e8m0" else tables[0].view(torch.float8_e4m3fn).float()
        values = E2M1[bits] if fp4 else bits.byte().view(torch.float8_e4m3fn).float()
        tables = [scale * 2.0 ** ((126 if fp4 else 120) - SUM_SHIFT if w.a_dtype == "bf16" else 0)]
    else:
        bits, scale = bits if order is None else bits[..., order], tables[0].float()
        values = bits.byte().view(torch.int8 if w.b_dtype[0] == "s" else torch.uint8).float()
        values -= tables[1].repeat_interleave(w.group_size, 2)[..., :k] if zeros else 0
    weights = values * scale.repeat_interleave(w.group_size, 2)[..., : w.k]
    data = b"".join(units(w, bits[group], [table[group] for table in tables]) for group in range(w.groups))
    data += b"" if order is None else order.numpy().tobytes()
    ctypes.memmove(packed, data, len(data))
    if w.gate == "halves":
        weights = torch.stack(weights.chunk(2, 1), 2).flatten(1, 2)
    _packed[data] = (weights if order is None else weights[..., order.argsort()]).mT


def units(w, bits, tables):
    """The bytes of one matrix, from its values' bits and its scales and zeros, each with a row for an output."""
    packing, width = packing_of(w), DTYPES[w.b_dtype].bits
    blocks, planes = -(-w.b_columns // 64), width // 4

    def padded(array):
        array = torch.stack(array.chunk(2), 1).flatten(0, 1) if w.gate == "halves" else array
        return torch.nn.functional.pad(array, (0, packing.units * 128 - w.k, 0, blocks * 64 - w.b_columns))

    def grid(*sizes):
        return map(torch.from_numpy, np.ix_(*map(range, (blocks, packing.units, *sizes))))

    block, unit, strip, high, plane, lane, low, nibble = grid(4, 2, planes, 32, 4, 8)
    k = unit * 128 + (high * 4 + low) * 16 + nibble // 2 % 2 * 8 + lane % 4 * 2 + nibble // 4
    q = padded(bits % 2**width)[block * 64 + strip * 16 + lane // 4 + nibble % 2 * 8, k]
    if w.w4a8:
        fields, tables = _w4a8_fields(w, padded(bits % 16), grid(4, 2, 32, 2, 2, 8)), _w4a8_tables(w, *tables)
    elif w.b_dtype == "e2m1":
        sign, size, i = q >> 3, q & 7, nibble % 4
        placed = torch.where(i < 3, (sign << 15 | size << 6) >> 3 * i, sign << 14 | (size & 4) << 11 | (size & 3) << 10)
        fields = placed << nibble // 4 * 16
    elif w.b_dtype == "e4m3":
        fields = (nibble // 2 % 2 == plane) * (q << nibble % 2 * 16 + nibble // 4 * 8)
    else:
        fields = ((q ^ (w.b_dtype[0] == "s") << width - 1) >> 4 * plane & 15) << 4 * nibble
    parts = [fields.sum(-1).int()]
    block, unit, group, strip, row, half = grid(128 // packing.group, 4, 8, 2)
    for table in tables:
        expanded = padded(table.repeat_interleave(w.group_size, 1)[:, : w.k])
        expanded = expanded[block * 64 + strip * 16 + half * 8 + row, unit * 128 + group * packing.group]
        parts.append(expanded.to(getattr(torch, DTYPES[w.given_a_dtype].array)))
    return torch.cat([part.flatten(2).view(torch.uint8) for part in parts], 2).numpy().tobytes()


def _w4a8_fields(w, bits, grid):
    """Of integers."""
    block, unit, strip, high, lane, low, lower, nibble = grid
    half, byte = nibble // 4, nibble % 4
    k = unit * 128 + (high * 2 + low) * 32 + half * 16 + lane % 4 * 4 + byte
    q = bits[block * 64 + strip * 16 + lower * 8 + lane // 4, k]
    if w.b_dtype == "u4" or w.zero_point:
        return (q ^ 8 * (w.b_dtype == "s4")) << 8 * byte + 4 * half
    placed = torch.where(q < 8, q, 0x80 | 15 - q) << 8 * byte + 4 * half
    return placed % 2**32 | placed >> 32


def _w4a8_tables(w, scales, *zeros):
    whole = ((table + 0x80 + 8 * (w.b_dtype == "s4")).short().view(torch.bfloat16) for table in zeros)
    return [scales * 2**9, *whole]


@contextmanager
def quantised_gpu(mock, folder):
    """Tuning gives its functions at once, and `tuned` has their workloads."""

    def obtain(specs, *_, **__):
        gpu.tuned += [spec.workloads[0] for spec in specs]
        return {spec.name: function_for(spec.workloads[0].replace(m=1)) for spec in specs}, {}

    with QuantisedGpu(mock, folder).in_pytorch() as gpu, pytest.MonkeyPatch.context() as patch:
        gpu.tuned = []
        patch.setattr("gemmsmith.torch.tuning_client.obtain", obtain)
        patch.setattr("gemmsmith.torch.pretrained.loader._gpu", lambda device: torch.device("cpu"))
        patch.setattr(type(TORCH), "on_stream", lambda *_: nullcontext())
        with threadpool_limits(1):  # these tensors are too small to share out
            yield gpu
