"""The tilings, and divisions of the work, that the search considers for Hopper's kernel template."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from gemmsmith.intrins.dtype import FP8_TYPES
from gemmsmith.tuner.codegen.outline import Outliner
from gemmsmith.tuner.codegen.side import in_halves
from gemmsmith.tuner.codegen.target import MAX_CLUSTER
from gemmsmith.tuner.codegen.tma import LARGE_OUTPUT_BYTES
from gemmsmith.tuner.codegen.warpgroup_store import best_store
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.operand import ceil_div

CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)]
ELASTIC_WIDTHS = (128, 176, 192, 256)  # 176 is the widest that has registers for two blocks of rows and a gate
BAND_ROWS = 2048


class _Tile(NamedTuple):
    rows: int  # along X
    group_rows: int  # those of one warpgroup
    width: int  # along Y
    pingpong: bool = False  # two groups take tiles in turn


def outlines(outliner: Outliner) -> Iterator[Schedule]:
    (extent_x, extent_y), w = outliner.extents, outliner.workload
    chip, store, grouped = outliner.target.multiprocessors, best_store(w.gemms[-1]), w.groups > 1
    divided_store = "staged" if w.epilogue_graph.by_rows else "direct"
    for (rows, group_rows, width, pingpong), cluster in product(_tiles(outliner), CLUSTERS):
        along_x, along_y = ceil_div(extent_x, rows), ceil_div(extent_y, width)
        tiles, sharers = outliner.tiles(rows, width), cluster[0] * cluster[1]
        if rows >= extent_x + 64 or along_x < cluster[0] or along_y < cluster[1] or (pingpong and tiles <= chip):
            continue
        if sharers > 1 and min(extent_x, extent_y) <= 16 and not w.weights_only:
            continue  # the tile that multicast would share is next to nothing
        splits = [(1, slices) for slices in outliner.slices(tiles, (1, 2)) if slices > MAX_CLUSTER or slices == 1]
        most = chip * (4 if width <= 32 else 1) if outliner.divides_k else 0
        splits += [(split, 1) for split in range(2, MAX_CLUSTER // sharers + 1) if tiles * split <= most]
        cluster_m, cluster_n = cluster[:: -1 if outliner.swap else 1]
        for split, slices in splits:
            if pingpong and split * slices > 1:
                continue
            outline = outliner.schedule(
                (rows, width),
                (group_rows, width),
                store=divided_store if split * slices > 1 else store,
                cluster_m=cluster_m,
                cluster_n=cluster_n,
                split_k=split,
                slices_k=slices,
                band=max(1, BAND_ROWS // (rows * cluster[0])),
                blocks=chip if grouped or (split == 1 and tiles * slices > chip) else 0,
                pingpong=pingpong,
                stream_b=(along_y if outliner.swap else along_x) <= cluster_m,
                stream_d=(store == "tma" or w.epilogue_graph.by_rows)
                and w.operand("d").total_bytes > LARGE_OUTPUT_BYTES,
            )
            yield outline
            if outliner.swap and width in ELASTIC_WIDTHS and sharers == cluster_m <= 2 and split * slices == 1:
                yield replace(outline, elastic=True, blocks=chip, stream_b=False)


def _tiles(outliner: Outliner) -> Iterator[_Tile]:
    w, width = outliner.workload, outliner.multiply.shape.n
    yield from (_Tile(rows, 64, width) for rows in (64, 128, 192))
    yield _Tile(256, 128, width)
    if w.packed_operand or w.weights_only:  # four groups pay only when they unpack, and so wait, in turn
        yield _Tile(256, 64, width)
    yield from (_Tile(rows, rows, width, pingpong=True) for rows in (64, 128))
    if outliner.swap and in_halves(w):  # a group needs a block of rows for each half
        yield _Tile(128, 128, width)
    if width == 128 and outliner.multiply.a in FP8_TYPES and not outliner.swap and outliner.extents[1] > width:
        yield _Tile(128, 64, 2 * width)  # short sums leave no registers for a wider instruction
