"""A small kernel for every intrinsic, generated from the catalogue, with its inputs and the result that it means."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, groupby, product
from pathlib import Path

import ml_dtypes
import numpy as np

from gemmsmith.intrins.catalogue import CATALOGUE, MULTIPLIES, accumulator_move, fragment_load, matrix_move
from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.intrins.ptx import Form, register_type, wrapper
from gemmsmith.tuner.codegen.amalgamation import amalgamate


@dataclass
class Probe:
    intrinsics: list
    call: str  # a function of conformance.cu
    data: Callable  # gives the buffers a, b, metadata and d, and the bytes that d should then start with
    threads: int = 32
    form: Form = Form()  # noqa: RUF009

    @property
    def min_arch(self):
        return max(intrinsic.min_arch for intrinsic in self.intrinsics)


def encode(values, dtype):
    if DTYPES[dtype].bits == 4:
        nibbles = np.ravel(values).astype(np.int64) & 15
        return (nibbles[0::2] | nibbles[1::2] << 4).astype(np.uint8).tobytes()
    return np.ravel(values + 0.0).astype(getattr(ml_dtypes, DTYPES[dtype].array, DTYPES[dtype].array)).tobytes()


def draw(random, dtype, shape):
    """The whole range of narrow integers; for the rest, whole numbers whose sums are exact."""
    kind = DTYPES[dtype]
    low, high = (kind.lowest, kind.highest) if kind.integer and kind.bits < 32 else (-3 * kind.signed, 3)
    return random.integers(low, high + 1, shape).astype(float)


def held(matrix, lanes):
    """The matrix as each thread in turn holds it."""
    places = np.array([lanes.place(t, e) for t, e in product(range(lanes.threads), range(lanes.elements))])
    return matrix[places[:, 0], places[:, 1]]


def sparse_form(random, multiply, kept):
    """The dense matrix that `kept` stands for under random metadata, and each thread's word for selector 0."""
    m, _, k = multiply.shape
    cell = 2 if multiply.bits == 4 else 1
    groups = k // cell // 4
    pairs = np.array(list(combinations(range(4), 2)))[random.integers(0, 6, (m, groups))]
    dense = np.zeros((m, groups, 4, cell))
    np.put_along_axis(dense, pairs[..., None], kept.reshape(m, groups, 2, cell), axis=2)
    words = np.zeros(multiply.threads, np.uint32)
    for row, group in product(range(m), range(groups)):
        lower = row % 16 // 8
        lane, nibble = (
            (group // 4, lower * 4 + group % 4) if multiply.bits == 16 else (group // 8 * 2 + lower, group % 8)
        )
        words[row // 16 * 32 + row % 8 * 4 + lane] |= int(pairs[row, group] @ [1, 4]) << 4 * nibble
    return dense.reshape(m, k), words.tobytes()


def swizzled_rows(b, dtype):
    rows = np.zeros((b.shape[1], 8, 16), np.uint8)
    chunks = np.frombuffer(encode(b.T, dtype), np.uint8).reshape(b.shape[1], -1, 16)
    for row, chunk in product(*map(range, chunks.shape[:2])):
        rows[row, chunk ^ row % 8] = chunks[row, chunk]
    return rows.tobytes()


def mapped(multiply):
    def data(random):
        lanes, (m, n, k), metadata = multiply.lanes, multiply.shape, b""
        a = kept = draw(random, multiply.a, lanes["a"].shape)
        b, d = draw(random, multiply.b, (k, n)), draw(random, multiply.d, (m, n))
        if multiply.sparse:
            a, metadata = sparse_form(random, multiply, kept)
        b_bytes = encode(held(b, lanes["b"]), multiply.b) if "b" in lanes else swizzled_rows(b, multiply.b)
        before, after = (encode(held(operand, lanes["d"]), multiply.d) for operand in (d, multiply.meaning(a, b, d)))
        return encode(held(kept, lanes["a"]), multiply.a), b_bytes, metadata, before, after

    call = f"{'warpgroup' if multiply.threads == 128 else 'in_registers'}<{{0}}, {str(multiply.sparse).lower()}>"
    return Probe([multiply], call, data, multiply.threads, Form(a_in_registers=True))


def opaque(wmma, a_k_major, b_k_major):
    (m, n, k), fill = wmma.shape, accumulator_move(wmma, "fill")

    def data(random):
        a, b, start = draw(random, wmma.a, (m, k)), draw(random, wmma.b, (k, n)), np.full(2, 3.0)
        stored = encode(a if a_k_major else a.T, wmma.a), encode(b.T if b_k_major else b, wmma.b)
        return *stored, b"", encode(start, wmma.d), encode(wmma.meaning(a, b, fill.meaning(start[0])), wmma.d)

    loads = [fragment_load(wmma, "a", k_major=a_k_major), fragment_load(wmma, "b", k_major=b_k_major)]
    strides = [factor for load in loads for factor in load.offset_factors.values()]
    call = f"opaque<{{0}}, {{1}}, {{2}}, {{3}}, {{4}}, {strides[0]}, {strides[1]}>"
    return Probe([wmma, *loads, fill, accumulator_move(wmma, "store")], call, data, form=Form(a_k_major, b_k_major))


def fill_and_store(fill):
    store = CATALOGUE[fill.name.replace("fill", "store")]

    def data(random):
        tile, value = draw(random, fill.type, fill.lanes["d"].shape), np.full(2, 3.0)
        after = encode(store.meaning(tile), fill.type).ljust(1024, b"\0") + encode(fill.meaning(value[0]), fill.type)
        return encode(held(tile, store.lanes["d"]), fill.type), encode(value, fill.type), b"", b"", after

    return Probe([fill, store], f"fill_and_store<{register_type(fill.type)}, {fill.registers}, {{0}}, {{1}}>", data)


def matrices(move):
    loads = move.family == "ldmatrix"

    def data(random):
        tile = random.permutation(64 * move.count).reshape(-1, 8).astype(float)
        in_memory, in_registers = encode(tile, "f16"), encode(held(move.meaning(tile), move.lanes["tile"]), "f16")
        return (in_memory, b"", b"", b"", in_registers) if loads else (in_registers, b"", b"", b"", in_memory)

    return Probe([move], f"matrices<{{0}}, {str(loads).lower()}>", data)


PROBES = [
    *(mapped(multiply) for multiply in MULTIPLIES if multiply.family != "wmma"),
    *(
        opaque(multiply, *layouts)
        for multiply in MULTIPLIES
        if multiply.family == "wmma"
        for layouts in product((True, False) if multiply.transposes else (True,), repeat=2)
    ),
    *(fill_and_store(intrinsic) for intrinsic in CATALOGUE.values() if intrinsic.family == "mma_fill"),
    *(
        matrices(matrix_move(family, count, transposed=transposed))
        for family, count, transposed in product(("ldmatrix", "stmatrix"), (1, 2, 4), (False, True))
    ),
]


def batches():
    """Probes that compile together, by a name."""

    def key(probe):
        first = probe.intrinsics[0]
        return f"sm_{probe.min_arch}-{first.family}" + ("-" + "-".join(first.types) if probe.threads == 128 else "")

    return {name: list(probes) for name, probes in groupby(sorted(PROBES, key=key), key)}


def source(probes):
    hopper = amalgamate(["hopper.cuh"], {}, without=["types.cuh"])
    parts = [amalgamate(["types.cuh"], {}), "#if __CUDA_ARCH__ == 900", hopper, "#endif"]
    parts.append(Path(__file__).with_suffix(".cu").read_text())
    for index, probe in enumerate(probes):
        call = probe.call.format(*(intrinsic.name for intrinsic in probe.intrinsics))
        parts += [f"namespace n{index} {{", *(wrapper(intrinsic, probe.form) for intrinsic in probe.intrinsics)]
        parts.append(f'extern "C" __global__ void probe{index}(Buffers io) {{ {call}(io); }} }}')
    return "\n".join(parts)
