"""A plan's launches, as its manifest lists them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.tuner.codegen.matrix import MatrixFormulas, Size, times
from gemmsmith.tuner.codegen.parameters import LAYER, PACKER, PREPARING, call_of
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.repacking import PITCH_BYTES, REPACK_THREADS, m_multiple, repacking_of
from gemmsmith.tuner.codegen.rows import REDUCE_THREADS
from gemmsmith.tuner.codegen.side import Side
from gemmsmith.tuner.codegen.source import COMBINE_THREADS, SORT_THREADS
from gemmsmith.tuner.codegen.template import KernelTemplate
from gemmsmith.tuner.manifest.format import Formula, Launch, Pack, Path, Word
from gemmsmith.tuner.workload.arguments import arrays_of, extras_of
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.packing import UNIT_ROWS, packed_bytes

ZERO = Formula()
M = Formula(terms=((1, 1),))


class _Prepared(NamedTuple):
    """Where a GEMM finds A and its scales, after the launch that puts them there, if there is one."""

    launches: list[Launch]
    a: Word
    a_scale: Word


def launches_of(plan: Plan) -> "Launches":
    return (_Layer if plan.workload.top_k else _Gemm)(plan)


class Launches(ABC):
    def __init__(self, plan: Plan) -> None:
        self._plan, self._workload = plan, plan.workload
        self._rows = Size(None, plan.workload.top_k or 1)  # of each GEMM's A and D
        self.workspace_bytes = ZERO

    @property
    @abstractmethod
    def paths(self) -> tuple[Path, ...]: ...

    @property
    def alignment(self) -> dict[str, int]:
        alignment = {name: array.alignment for name, array in arrays_of(self._workload).items()}
        return alignment | ({"workspace": 16} if self.workspace_bytes != ZERO else {})

    @property
    def packs(self) -> list[Pack | None]:
        """Of the first GEMM's operand, and of `down`."""
        gemms = self._plan.gemms
        return [self._pack(gemms[0], "pack"), self._pack(gemms[1], "pack_down") if gemms[1:] else None]

    def _pack(self, gemm: KernelTemplate, name: str) -> Pack | None:
        packing, w = gemm.x.packing, gemm.workload
        if not packing or not w.packed_operand:
            return None
        rows = Size(None if w.packed_operand == "a" else w.b_columns)
        given = {"source": True, "scales": w.group_size, "zeros": w.zero_point, "order": w.act_order}
        words = PACKER.words(
            Word(),
            row_stride=Word(scalar="row_stride"),
            k_stride=Word(scalar="k_stride"),
            rows=Word(value=rows.units()),
            **{buffer: Word(buffer=buffer) for buffer in (*filter(given.get, given), "packed", "fault")},
        )
        blocks = rows.units(UNIT_ROWS) * w.groups
        return Pack(
            operand=w.packed_operand if gemm is self._plan.main else "down",
            bytes=blocks * packing.block_bytes + Formula(constant=4 * w.k * w.act_order),
            launch=Launch(function=name, blocks=blocks * packing.units, threads=128, words=words),
        )

    def _prepare(self, index: int, name: str, source: Word, rows: Size) -> "_Prepared":
        """For one of the plan's GEMMs. Reserves the workspace that it needs."""
        preparing = self._plan.preparings[index]
        if not preparing:
            return _Prepared([], source, Word(buffer="a_scale" if self._workload.scales_a else None))
        w, a = preparing.gemm, preparing.gemm.operand("a")
        to = self._reserve(rows.units() * (a.ld * a.bits // 8))
        scales = Word(buffer="a_scale" if w.scales_a else None)
        if preparing.finds_scales:
            scales = self._reserve(rows.units(4) * (16 * self._plan.gemms[index].scale_pitch))
        order = Word(buffer="b", value=Formula(constant=packed_bytes(w))) if w.act_order else Word()
        words = PREPARING.words(Word(), rows=Word(value=rows.units()), source=source, to=to, scales=scales, order=order)
        blocks = rows.units(preparing.teams) * preparing.segments
        return _Prepared([Launch(function=name, blocks=blocks, threads=preparing.threads, words=words)], to, scales)

    @property
    def _given(self) -> dict[str, Word]:
        """The call's further arrays, and its epilogue's numbers."""
        numbers = {slot: Word(scalar=slot) for slot in self._workload.epilogue_graph.number_slots.values()}
        return {extra.name: Word(buffer=extra.name) for extra in extras_of(self._workload)} | numbers

    def _reserve(self, size: Formula) -> Word:
        address = Word(buffer="workspace", value=self.workspace_bytes)
        self.workspace_bytes += size
        return address

    def _multiply(
        self, gemm: KernelTemplate, name: str, abd: Sequence[MatrixFormulas], max_m: int | None, **words: Word
    ) -> Launch:
        a, b, d = abd
        if gemm.b.packing:
            b = replace(b, batch_stride=Formula(constant=packed_bytes(gemm.workload)))
        x, y = (b, a) if gemm.schedule.swap else (a, b)
        a_scale = MatrixFormulas.of(gemm.a_scales, words["a_scale"], self._rows)
        return Launch(
            function=name,
            blocks=self._blocks(gemm, max_m),
            threads=gemm.threads,
            cluster=gemm.cluster,
            shared_bytes=gemm.shared_bytes,
            tensor_maps=gemm.tensor_maps(x, y, d, a_scale),
            words=call_of(gemm.workload).words(
                Word(), m=Word(value=self._rows.units()), x=x.words, y=y.words, d=d.address, **words
            ),
        )

    def _blocks(self, gemm: KernelTemplate, max_m: int | None) -> Formula:
        """With groups, enough for any routing: each may end in a tile that is not full, but no tile has no row."""
        s, w = gemm.schedule, gemm.workload
        strips = self._rows.units(gemm.least_rows * gemm.a.cluster)
        if w.groups > 1:
            few = s.blocks or (max_m is not None and max_m <= self._sparse_m)
            strips = self._rows.units() if few else strips + Formula(constant=w.groups)
        blocks = strips * (gemm.b.clusters * gemm.cluster * w.batch * s.slices_k)
        return blocks.model_copy(update={"cap": s.blocks or None})

    @property
    def _sparse_m(self) -> int:
        """The largest M that has no more rows than groups, where that makes for a smaller grid; or else 0."""
        w = self._workload
        return 0 if w.groups == 1 or self._plan.schedule.blocks else w.groups // self._rows.factor


class _Gemm(Launches):
    """One GEMM, perhaps after `repack` and before `reduce`."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        w, gemm, slices = plan.workload, plan.main, plan.schedule.slices_k
        self._prepared = self._prepare(0, "prepare", Word(buffer="a"), self._rows)
        self._copies = {side.operand.name: self._copy(side) for side in (gemm.b, gemm.a) if repacking_of(side)}
        self._partials = self._reserve(M * (w.n * w.batch * slices * gemm.sum_bytes)) if slices > 1 else Word()
        self._row_parts = self._reserve(M * gemm.rows.part_bytes) if gemm.rows and gemm.rows.part_bytes else Word()

    @property
    def paths(self) -> tuple[Path, ...]:
        gemm = self._plan.main
        always = [side for side in (gemm.a, gemm.b) if side.repacked]
        if self._sparse_m:
            return self._path(always, max_m=self._sparse_m), self._path(always)
        if (multiple := m_multiple(gemm.a)) > 1:
            return self._path(always, multiple), self._path([gemm.a, *always])
        return (self._path(always),)

    def _copy(self, side: Side) -> MatrixFormulas:
        source = MatrixFormulas.of(side.operand)
        kept = side.k_major == side.operand.k_major
        lines, length = (source.lines, source.length) if kept else (source.length, source.lines)
        pitch = length.units(PITCH_BYTES * 8 // side.bits) * PITCH_BYTES
        size, distinct = times(pitch, lines.units()), side.operand.distinct
        return MatrixFormulas(self._reserve(size * distinct), lines, length, pitch, size if distinct > 1 else ZERO)

    def _path(self, repacked: list[Side], multiple: int = 1, max_m: int | None = None) -> Path:
        gemm, w = self._plan.main, self._workload
        a, b = (
            self._copies[side.operand.name] if side in repacked else MatrixFormulas.of(side.operand, address)
            for side, address in ((gemm.a, self._prepared.a), (gemm.b, None))
        )
        main = self._multiply(
            gemm,
            "gemm",
            (a, b, MatrixFormulas.of(w.operand("d"))),
            max_m,
            d_batch_stride=Word(value=M * w.operand("d").ld if w.stride_d is None else Formula(constant=w.stride_d)),
            partials=self._partials,
            alpha=Word(scalar="alpha"),
            beta=Word(scalar="beta"),
            row_parts=self._row_parts,
            **self._given | {"a_scale": self._prepared.a_scale},
        )
        launches = [*self._prepared.launches, *([self._repack(repacked)] if repacked else []), main]
        if gemm.schedule.slices_k > 1:
            blocks = self._over_rows(gemm.rows.of_a_block) if gemm.rows else self._over_outputs
            launches.append(Launch(function="reduce", blocks=blocks, threads=REDUCE_THREADS, words=main.words))
        if gemm.joins_rows:
            blocks = self._over_rows(REDUCE_THREADS // 32)
            launches.append(Launch(function="join_rows", blocks=blocks, threads=REDUCE_THREADS, words=main.words))
        return Path(m_multiple=multiple, max_m=max_m, launches=tuple(launches))

    def _over_rows(self, rows_of_a_block: int) -> Formula:
        return self._rows.units(rows_of_a_block) * self._workload.batch

    @property
    def _over_outputs(self) -> Formula:
        """Blocks with a thread for each."""
        across = self._workload.n * self._workload.batch
        rows = max(1, REDUCE_THREADS // across)
        return self._rows.units(rows) * ceil_div(rows * across, REDUCE_THREADS)

    def _repack(self, repacked: list[Side]) -> Launch:
        words: list[Word] = []
        blocks = ZERO
        for side in (self._plan.main.a, self._plan.main.b):
            if side not in repacked or not (repacking := repacking_of(side)):
                words += [Word()] * 8
                continue
            source, copy = MatrixFormulas.of(side.operand), self._copies[side.operand.name]
            words += [*source.words, *copy.words, Word(value=source.lines.units()), Word(value=source.length.units())]
            tiles = times(source.lines.units(repacking.tile_lines), source.length.units(repacking.tile_length))
            blocks += tiles * side.operand.distinct
        return Launch(function="repack", blocks=blocks, threads=REPACK_THREADS, words=tuple(words))


class _Layer(Launches):
    """A layer of experts: `sort`, unless there are few tokens; its two GEMMs; and `combine`."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        pairs = self._rows.units()
        up, down = plan.gemms
        self._results = self._reserve(pairs * (down.workload.operand("d").ld * down.out_bytes))
        self._up = self._prepare(0, "prepare", Word(buffer="a"), Size(None))
        if up.quantises_output:
            self._hidden = self._reserve(pairs * up.workload.n)
            self._down = _Prepared([], self._hidden, self._reserve(pairs * (4 * down.scale_pitch)))
        else:
            self._hidden = self._reserve(pairs * (up.workload.operand("d").ld * up.out_bytes))
            self._down = self._prepare(1, "prepare_down", self._hidden, self._rows)
        self._tokens, self._pair_rows = self._reserve(pairs * 4), self._reserve(pairs * 4)
        self._offsets = self._reserve(Formula(constant=4 * plan.workload.groups))

    @property
    def paths(self) -> tuple[Path, ...]:
        limits = sorted({self._plan.main.role.few_tokens, self._sparse_m} - {0})
        return tuple(map(self._path, [*limits, None]))

    def _path(self, max_m: int | None) -> Path:
        w, (up, down) = self._workload, self._plan.gemms
        routing = {"ids": Word(buffer="ids"), "types": Word(scalar="types")}
        routing |= {"offsets": self._offsets, "tokens": self._tokens}
        layer = LAYER.words(
            Word(),
            pairs=Word(value=self._rows.units()),
            weights=Word(buffer="weights"),
            rows=self._pair_rows,
            results=self._results,
            d=Word(buffer="d"),
            **routing,
        )

        first, taken_by_down = self._given | routing, call_of(down.workload).members
        second = {name: word for name, word in first.items() if name in taken_by_down}
        second |= {"bias": first.get("down_bias", Word()), "b_scale": first.get("down_scale", Word())}

        first |= {"row_parts": self._down.a_scale} if up.quantises_output else {}

        def multiply(gemm: KernelTemplate, name: str, given: _Prepared, b: str, d: Word, **words: Word) -> list[Launch]:
            a_b_d = map(
                MatrixFormulas.of, gemm.workload.operands.values(), (given.a, Word(buffer=b), d), [self._rows] * 3
            )
            return [*given.launches, self._multiply(gemm, name, [*a_b_d], max_m, **words | {"a_scale": given.a_scale})]

        alpha, across = Word(scalar="alpha"), ceil_div(w.k, self._plan.schedule.d_offset_factor * COMBINE_THREADS)
        launches = (
            Launch(function="sort", blocks=Formula(constant=w.groups), threads=SORT_THREADS, words=layer),
            *multiply(up, "gemm", self._up, "b", self._hidden, alpha=alpha, **first),
            *multiply(down, "gemm_down", self._down, "down", self._results, **second),
            Launch(function="combine", blocks=M * across, threads=COMBINE_THREADS, words=layer),
        )
        unsorted = max_m is not None and max_m <= up.role.few_tokens
        return Path(m_multiple=1, max_m=max_m, launches=launches[unsorted:])
