"""Quantising, reading checkpoints and pruning."""

from itertools import combinations

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmsmith import InvalidInput, prune, quantise, unpack_awq, unpack_gptq
from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.runtime.packing import pack_signature
from gemmsmith.tuner.workload.fields import Workload

generators = st.integers(0, 2**32).map(np.random.default_rng)
FORMATS = [("s4", False), ("s4", True), ("u4", True), ("s8", False), ("s8", True), ("u8", True)]


def assert_pack_takes(weights):
    signature = pack_signature(Workload.parse(weights.workload | {"m": 1}), 1)
    assert (weights.zeros is None) == ("zeros" not in signature)
    assert (weights.order is None) == ("order" not in signature)
    for name, expected in signature.items():
        array = getattr(weights, "q" if name == "values" else name)
        assert (array.shape, array.dtype.name) == (expected.shape, expected.dtypes[0])
        assert name == "values" or array.flags.c_contiguous


@pytest.mark.parametrize(("b_dtype", "zero_point"), FORMATS)
@given(
    rng=generators,
    k=st.integers(1, 300),
    group_size=st.sampled_from([32, 64, 128, None]),
    a_dtype=st.sampled_from(["f16", "bf16"]),
    size=st.sampled_from([0, 1e-7, 0.02, 1000]),
    mean=st.sampled_from([-5, 0, 5]),
)
def test_quantised_values_are_within_half_a_step(b_dtype, zero_point, rng, k, group_size, a_dtype, size, mean):
    matrix, group_size = (rng.normal(mean, 1, (5, k)) * size).astype(np.float32).T, group_size or k
    weights = quantise(matrix, a_dtype=a_dtype, b_dtype=b_dtype, group_size=group_size, zero_point=zero_point)
    assert_pack_takes(weights)
    assert DTYPES[b_dtype].lowest <= weights.q.min() <= weights.q.max() <= DTYPES[b_dtype].highest
    steps = weights.scales.astype(np.float64).repeat(group_size, axis=0)[:k]
    zeros = weights.zeros.astype(np.float64).repeat(group_size, axis=0)[:k] if zero_point else 0
    restored = (weights.q - zeros) * steps
    assert (np.abs(restored - matrix) <= 0.5001 * steps).all()
    np.testing.assert_array_equal(weights.dequantise(), restored)


@pytest.mark.parametrize(("b_dtype", "zero_point"), [*FORMATS, ("u4", False), ("u8", False)])
def test_a_matrix_on_the_grid_uses_every_integer(b_dtype, zero_point):
    q = np.arange(DTYPES[b_dtype].lowest, DTYPES[b_dtype].highest + 1)[:, None]
    matrix = (q - 3 * zero_point) * 0.25
    weights = quantise(matrix, b_dtype=b_dtype, group_size=len(q), zero_point=zero_point)
    np.testing.assert_array_equal(weights.q, q)
    np.testing.assert_array_equal(weights.dequantise(), matrix)


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (np.ones(4), {}, "matrix: has shape"),
        (np.ones((0, 4)), {}, "matrix: has shape"),
        ([[1j]], {}, "real numbers"),
        ([[np.nan]], {}, "not finite"),
        ([[1e6]], {}, "not finite in f16"),
        ([[1e300]], {"a_dtype": "bf16"}, "not finite in bf16"),
        ([[-1.0]], {"b_dtype": "u4"}, "zero_point: is needed"),
        ([[1.0]], {"group_size": 48}, "group_size: should be 32"),
        ([[1.0]], {"a_dtype": "f32"}, "f16 or bf16 A"),
        ([[1.0]], {"b_dtype": "f16", "group_size": None}, "b_dtype: should be s4"),
    ],
)
def test_quantise_refuses(matrix, options, message):
    with pytest.raises(InvalidInput, match=message):
        quantise(matrix, **options)


def words(values, bits, order=None):
    """Packs each row into int32, with the value at `order[i]` of each run in field i."""
    order = order or range(32 // bits)
    runs = values.astype(np.int64).reshape(len(values), -1, len(order))
    return sum(runs[..., column] << bits * field for field, column in enumerate(order)).astype(np.int32)


def layer(rng, bits=4, k=256, n=16, group_size=64):
    """Integers, zeros and scales, and the matrix that they mean."""
    group = np.arange(k) // (k if group_size == -1 else group_size)
    q, zeros = rng.integers(0, 2**bits, (k, n)), rng.integers(0, 2**bits, (group[-1] + 1, n))
    scales = rng.uniform(0.01, 0.1, zeros.shape).astype(np.float16)
    return q, zeros, scales, group, (q - zeros[group]) * scales[group].astype(np.float64)


@given(
    rng=generators,
    bits=st.sampled_from([4, 8]),
    k=st.sampled_from([32, 160, 512]),
    group_size=st.sampled_from([32, 64, 96, 128, 256, -1]),
    version=st.sampled_from(["gptq", "gptq_v2"]),
    act_order=st.booleans(),
)
def test_gptq_round_trip(rng, bits, k, group_size, version, act_order):
    q, zeros, scales, g_idx, matrix = layer(rng, bits, k, group_size=group_size)
    rows = rng.permutation(k) if act_order else np.arange(k)
    q, g_idx, matrix = q[rows], g_idx[rows], matrix[rows]
    qzeros = words(zeros - (version == "gptq"), bits)  # a field of -1 borrows from the next
    options = {"bits": bits, "group_size": group_size, "checkpoint_format": version}
    weights = unpack_gptq(words(q.T, bits).T, qzeros, scales, g_idx, **options)
    assert_pack_takes(weights)
    np.testing.assert_array_equal(weights.dequantise(), matrix)
    if act_order and g_idx.any():
        assert weights.order.tolist() == sorted(range(k), key=g_idx.__getitem__)
    else:
        assert weights.order is None


@pytest.mark.parametrize("awq", [False, True])
@pytest.mark.parametrize(("k", "shards"), [(10944, 2), (384, 4)])
def test_a_shard_that_starts_inside_a_group_is_never_misread(k, shards, awq):
    q, zeros, scales, g_idx, matrix = layer(np.random.default_rng(0), k=k, group_size=128)
    rows, groups = k // shards, -(-k // shards // 128)

    def unpack(shard, g_idx):
        part, steps = q[shard * rows :][:rows], slice(shard * groups, (shard + 1) * groups)
        if awq:
            qweight, qzeros = (words(values, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for values in (part, zeros[steps]))
            return unpack_awq(qweight, qzeros, scales[steps], group_size=128, g_idx=g_idx)
        options = {"bits": 4, "group_size": 128, "checkpoint_format": "gptq_v2"}
        return unpack_gptq(words(part.T, 4).T, words(zeros[steps], 4), scales[steps], g_idx, **options)

    for groups_of_rows in (None, g_idx[rows : 2 * rows], g_idx[rows : 2 * rows] - g_idx[rows]):
        with pytest.raises(InvalidInput, match=r"g_idx: .*shard"):
            unpack(1, groups_of_rows)
    np.testing.assert_array_equal(unpack(0, g_idx[:rows]).dequantise(), matrix[:rows])


@pytest.mark.parametrize(("version", "zero"), [("gptq", 8), ("gptq_v2", 7)])
def test_gptq_words(version, zero):
    qweight, qzeros = np.full((1, 8), 0xF6543210, np.uint32), np.full((1, 1), 0x77777777, np.int32)
    weights = unpack_gptq(qweight, qzeros, np.ones((1, 8)), None, bits=4, group_size=-1, checkpoint_format=version)
    assert weights.q[:, 0].tolist() == [0, 1, 2, 3, 4, 5, 6, 15]
    assert weights.zeros.tolist() == [[zero] * 8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g_idx": np.arange(256) % 5}, "g_idx: does not divide"),
        ({"g_idx": np.arange(32, 288) // 64}, "shard must cut no group"),
        ({"group_size": 128}, "g_idx: does not divide"),
        ({"group_size": 128, "g_idx": None}, "scales: holds"),
        ({"group_size": 16}, "multiple of 32"),
        ({"bits": 3}, "4 or 8"),
        ({"bits": 8, "g_idx": None}, "scales: holds"),
        ({"checkpoint_format": "marlin"}, "gptq or gptq_v2"),
        ({"qzeros": np.zeros((4, 2), np.int16)}, "int32"),
        ({"qzeros": np.zeros((4, 4), np.int32)}, "qzeros: holds"),
        ({"scales": np.full((4, 16), np.inf)}, "not finite"),
    ],
)
def test_gptq_refuses(change, message):
    q, zeros, scales, g_idx, _ = layer(np.random.default_rng(0))
    arguments = {"qweight": words(q.T, 4).T, "qzeros": words(zeros, 4), "scales": scales, "g_idx": g_idx}
    with pytest.raises(InvalidInput, match=message):
        unpack_gptq(**arguments | {"bits": 4, "group_size": 64, "checkpoint_format": "gptq_v2"} | change)


@given(rng=generators, group_size=st.sampled_from([32, 128, -1]))
def test_awq_round_trip(rng, group_size):
    q, zeros, scales, _, matrix = layer(rng, group_size=group_size)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    weights = unpack_awq(words(q, 4, order), words(zeros, 4, order), scales, group_size=group_size)
    assert_pack_takes(weights)
    np.testing.assert_array_equal(weights.dequantise(), matrix)


def test_awq_words_and_bf16_scales():
    qweight, qzeros = np.full((1, 1), 0x75316420, np.int32), np.full((1, 1), 0xFDB9ECA8, np.uint32)
    weights = unpack_awq(qweight, qzeros, np.ones((1, 8), np.float16), group_size=-1, a_dtype="bfloat16")
    assert_pack_takes(weights)
    assert weights.q.tolist() == [list(range(8))]
    assert weights.zeros.astype(int).tolist() == [list(range(8, 16))]


def test_awq_refuses_a_layout_packed_along_k():
    q, zeros, scales, _, _ = layer(np.random.default_rng(0))
    with pytest.raises(InvalidInput, match="layout"):
        unpack_awq(words(q.T, 4), words(zeros, 4), scales, group_size=64)


@given(
    rng=generators,
    k=st.integers(1, 35),
    pairs=st.booleans(),
    dtype=st.sampled_from([np.int8, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]),
)
def test_pruning_keeps_the_most_that_the_pattern_allows(rng, k, pairs, dtype):
    matrix = rng.choice([-128, -3, -2, 0, 1, 2, 3, 7], (k, 3)).astype(dtype)
    before, width = matrix.astype(int), 1 + pairs
    pruned = prune(matrix, pairs=pairs)
    after = pruned.astype(int)
    assert pruned.dtype == dtype
    assert (matrix.astype(int) == before).all()
    assert ((after == before) | (after == 0)).all()
    assert (prune(matrix.T, sparse="a", pairs=pairs).astype(int) == after.T).all()

    def cells(values):
        return (np.pad(values, ((0, -k % (4 * width)), (0, 0))).T.reshape(-1, 4, width) ** 2).sum(axis=-1)

    for dense, kept in zip(cells(before), cells(after), strict=True):
        assert np.count_nonzero(kept) <= 2
        assert kept.sum() == max(map(sum, combinations(dense, 2)))


def test_pruning_breaks_ties_toward_the_lower_index():
    assert prune([[1, -1, 1, 1]], sparse="a").tolist() == [[1, -1, 0, 0]]


@pytest.mark.parametrize(("matrix", "sparse"), [([[np.nan]], "b"), ([1.0], "b"), ([[1.0]], "none")])
def test_prune_refuses(matrix, sparse):
    with pytest.raises(InvalidInput):
        prune(matrix, sparse=sparse)
