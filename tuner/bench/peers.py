"""Other rivals for `gemmsmith bench`, through PyTorch."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.bench.block_fp8 import Candidate, block_fp8_peers, is_block_fp8
from gemmsmith.tuner.bench.experts import Peer, expert_peers
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.measure.harness import Harness
from gemmsmith.tuner.measure.timing import Replay, race
from gemmsmith.tuner.workload.fields import Workload


def peer_replays(
    harness: Harness, workload: Workload, count: int, *, kernel: Kernel, rival: Path | None
) -> dict[str, Replay]:
    """Of several candidates with one name, the fastest. One that PyTorch refuses is left out."""
    stream = torch.cuda.ExternalStream(harness.stream, harness.gpu.index)
    best: dict[str, Replay] = {}

    def replay(graph: Any) -> None:
        with torch.cuda.stream(stream):
            graph.replay()

    with torch.cuda.stream(stream):
        for name, function, sets in _peers(workload, count, kernel, rival):
            try:
                function(*sets[0])
            except RuntimeError as error:
                if name not in best:
                    warnings.warn(f"{name} cannot run this workload: {error}", stacklevel=1)
                continue
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                outputs = [function(*operands) for operands in sets]
            rivals = [Replay(partial(replay, graph), count, (sets, outputs)), *([best[name]] if name in best else [])]
            times = race(harness, dict(enumerate(rivals)), 5)
            best[name] = rivals[min(times, key=times.__getitem__)]
    return best


def _peers(w: Workload, count: int, kernel: Kernel, rival: Path | None) -> Iterator[Peer]:
    if w.groups > 1:
        yield from expert_peers(w, count, rival)
    else:
        for name, function, operands in block_fp8_peers(kernel) if is_block_fp8(w) else _dense_peers(w):
            yield name, function, [tuple(operand.clone() for operand in operands) for _ in range(count)]


def _dense_peers(w: Workload) -> Iterator[Candidate]:
    plain = (
        w.batch == 1
        and not (w.bias or w.add_c or w.applies_a_function)
        and w.gate == "none"
        and w.out_dtype == w.a_dtype
    )
    if DTYPES[w.a_dtype].bits != 16 or not plain or w.k == 0:
        return
    random = partial(torch.randn, dtype=getattr(torch, DTYPES[w.a_dtype].array), device="cuda")
    a = random(w.m, w.k) if w.a_layout == "row" else random(w.k, w.m).T
    aligned = w.a_layout == "row" and w.k % 256 == 0 and w.n % 64 == 0
    if not w.packed_operand and not w.weights_only:
        torch.compiler.reset()
        options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
        compiled = torch.compile(lambda a, b: a @ b, dynamic=False, options=options)
        yield "Triton", compiled, (a, random(w.k, w.n) if w.b_layout == "row" else random(w.n, w.k).T)
    elif aligned and w.a_dtype == "bf16" and w.group_size in (32, 64, 128) and w.b_dtype in ("s4", "u4"):
        nibbles = torch.randint(256, (w.n, w.k // 2), dtype=torch.uint8, device="cuda")
        operands = (a, torch._convert_weight_to_int4pack(nibbles, 8), random(w.k // (w.group_size or 1), w.n, 2))
        yield "int4pack_mm", lambda a, b, scales: torch._weight_int4pack_mm(a, b, w.group_size, scales), operands
    elif aligned and w.sparse == "b" and w.m % 8 == 0:
        groups = random(w.n, w.k // 4, 4)
        dropped = torch.rand_like(groups, dtype=torch.float32).argsort(-1)[..., :2]
        packed = torch._cslt_compress(groups.scatter(-1, dropped, 0).reshape(w.n, w.k))
        # Its default algorithm, as PyTorch's search for others fails. It may leave D transposed, if that is faster.
        for transpose in (False, True):
            yield "cuSPARSELt", partial(_sparse_product, transpose), (a, packed)


def _sparse_product(transpose: bool, a: Any, packed: Any) -> Any:
    return torch._cslt_sparse_mm(packed, a.T, transpose_result=transpose)
