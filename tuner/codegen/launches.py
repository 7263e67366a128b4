"""A plan's launches, as its manifest lists them. The words mirror the argument structs in `kernels/`."""

from dataclasses import dataclass
from typing import Literal

from gemmsmith.tuner.codegen.plan import SWIZZLE_BYTES, Plan, Side
from gemmsmith.tuner.codegen.repacking import PITCH_BYTES, REPACK_THREADS, m_multiple, repacking_of
from gemmsmith.tuner.codegen.source import REDUCE_THREADS
from gemmsmith.tuner.manifest.format import Buffer, Formula, Launch, Pack, Path, TensorMap, Word
from gemmsmith.tuner.workload.operand import Operand, ceil_div
from gemmsmith.tuner.workload.packing import UNIT_ROWS

ZERO = Formula()
M = Formula(terms=((1, 1),))
_ELEMENTS: dict[int, Literal["uint8", "uint16", "uint32"]] = {8: "uint8", 16: "uint16", 32: "uint32"}
_SWIZZLES: dict[int, Literal[32, 64, 128]] = {32: 32, 64: 64, 128: 128}


@dataclass(frozen=True)
class _Size:
    """M or a constant, in whole units."""

    value: int | None  # None for M

    def units(self, unit: int = 1) -> Formula:
        return Formula(terms=((1, unit),)) if self.value is None else Formula(constant=ceil_div(self.value, unit))


def _times(a: Formula, b: Formula) -> Formula:
    """At most one factor depends on M."""
    return a * b.constant if a.terms else b * a.constant


@dataclass(frozen=True)
class _Matrix:
    """Where the main kernel finds an operand. Strides are in bytes."""

    address: Word
    lines: _Size
    length: _Size
    pitch: Formula
    batch_stride: Formula

    @classmethod
    def of(cls, operand: Operand) -> "_Matrix":
        rows, columns = _Size(operand.rows if operand.name == "b" else None), _Size(operand.columns)
        lines, length = (rows, columns) if operand.layout == "row" else (columns, rows)
        pitch = Formula(constant=operand.ld * operand.bits // 8)
        if operand.ld_follows_m:
            pitch = length.units(operand.per_byte) * ceil_div(operand.bits, 8)
        stride = _times(pitch, lines.units())
        if operand.given_stride is not None:
            stride = Formula(constant=operand.given_stride * operand.bits // 8)
        return cls(Word(buffer=operand.name), lines, length, pitch, stride)

    @property
    def words(self) -> list[Word]:
        return [self.address, Word(value=self.pitch), Word(value=self.batch_stride)]


class Launches:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.workspace_bytes = ZERO
        self._copies = {side.operand.name: self._copy(side) for side in (plan.b, plan.a) if repacking_of(side)}
        w, slices = plan.workload, plan.schedule.slices_k
        self._partials = self._reserve(M * (w.n * w.batch * slices * plan.sum_bytes)) if slices > 1 else Word()

    @property
    def paths(self) -> tuple[Path, ...]:
        plan = self._plan
        always = [side for side in (plan.a, plan.b) if side.repacked]
        if (multiple := m_multiple(plan.a)) == 1:
            return (self._path(1, always),)
        return self._path(multiple, always), self._path(1, [plan.a, *always])

    @property
    def alignment(self) -> dict[str, int]:
        plan, w = self._plan, self._plan.workload
        alignment: dict[str, int] = {name: w.operand(name).promised_bytes for name in ("a", "b", "d")}
        alignment |= {name: plan.out_bytes for name, used in (("c", w.add_c), ("bias", w.bias)) if used}
        alignment |= {"a_scale": 4, "b_scale": 4} if w.scale != "none" else {}
        return alignment | ({"workspace": 16} if self.workspace_bytes != ZERO else {})

    @property
    def pack(self) -> Pack | None:
        side, w = self._plan.x, self._plan.workload
        if not side.packing or not w.packed_operand:
            return None
        rows = self._extent(side)
        words = (
            Word(buffer="source"),
            Word(scalar="row_stride"),
            Word(scalar="k_stride"),
            Word(value=rows.units()),
            Word(buffer="scales" if w.group_size else None),
            Word(buffer="zeros" if w.zero_point else None),
            Word(buffer="packed"),
            Word(buffer="fault"),
        )
        launch = Launch(function="pack", blocks=rows.units(UNIT_ROWS) * side.packing.units, threads=128, words=words)
        return Pack(operand=w.packed_operand, bytes=rows.units(UNIT_ROWS) * side.packing.block_bytes, launch=launch)

    def _extent(self, side: Side) -> _Size:
        return _Size(None if side is self._plan.a else side.extent)

    def _reserve(self, size: Formula) -> Word:
        address = Word(buffer="workspace", value=self.workspace_bytes)
        self.workspace_bytes += size
        return address

    def _copy(self, side: Side) -> _Matrix:
        source = _Matrix.of(side.operand)
        kept = side.k_major == side.operand.k_major
        lines, length = (source.lines, source.length) if kept else (source.length, source.lines)
        pitch = length.units(PITCH_BYTES * 8 // side.bits) * PITCH_BYTES
        size, distinct = _times(pitch, lines.units()), side.operand.distinct
        return _Matrix(self._reserve(size * distinct), lines, length, pitch, size if distinct > 1 else ZERO)

    def _path(self, multiple: int, repacked: list[Side]) -> Path:
        plan, w, s = self._plan, self._plan.workload, self._plan.schedule
        x, y = (
            self._copies[side.operand.name] if side in repacked else _Matrix.of(side.operand)
            for side in (plan.x, plan.y)
        )
        d = _Matrix.of(w.operand("d"))
        optional: tuple[Buffer, ...] = ("c", "bias", "a_scale", "b_scale")
        call = (
            Word(value=M),
            *x.words,
            *y.words,
            d.address,
            Word(value=M * w.operand("d").ld if w.stride_d is None else Formula(constant=w.stride_d)),
            *(Word(buffer=name if name in self.alignment else None) for name in optional),
            self._partials,
            Word(scalar="alpha"),
            Word(scalar="beta"),
        )
        tiles = _Size(None).units(plan.a.block * plan.a.cluster)
        blocks = tiles * (plan.b.clusters * plan.cluster * w.batch * s.slices_k)
        gemm = Launch(
            function="gemm",
            blocks=blocks.model_copy(update={"cap": s.blocks or None}),
            threads=plan.threads,
            cluster=plan.cluster,
            shared_bytes=plan.shared_bytes,
            tensor_maps=self._tensor_maps(x, y, d) if plan.warpgroup else (),
            words=call,
        )
        launches = [self._repack(repacked), gemm] if repacked else [gemm]
        if s.slices_k > 1:
            rows = max(1, REDUCE_THREADS // (w.n * w.batch))
            blocks = _Size(None).units(rows) * ceil_div(rows * w.n * w.batch, REDUCE_THREADS)
            launches.append(Launch(function="reduce", blocks=blocks, threads=REDUCE_THREADS, words=call))
        return Path(m_multiple=multiple, launches=tuple(launches))

    def _repack(self, repacked: list[Side]) -> Launch:
        words: list[Word] = []
        blocks = ZERO
        for side in (self._plan.a, self._plan.b):
            if side not in repacked or not (repacking := repacking_of(side)):
                words += [Word()] * 8
                continue
            source, copy = _Matrix.of(side.operand), self._copies[side.operand.name]
            words += [*source.words, *copy.words, Word(value=source.lines.units()), Word(value=source.length.units())]
            tiles = _times(source.lines.units(repacking.tile_lines), source.length.units(repacking.tile_length))
            blocks += tiles * side.operand.distinct
        return Launch(function="repack", blocks=blocks, threads=REPACK_THREADS, words=tuple(words))

    def _tensor_maps(self, x: _Matrix, y: _Matrix, d: _Matrix) -> tuple[TensorMap | None, ...]:
        plan = self._plan
        maps = [
            None if side.packing else self._map(matrix, side.operand, side.bits, SWIZZLE_BYTES, side.lines // copies)
            for side, matrix, copies in ((plan.x, x, plan.y.cluster), (plan.y, y, plan.x.cluster))
        ]
        if plan.schedule.store != "tma":
            return (*maps, None)
        lines, length = (plan.chunk, 64) if plan.schedule.swap else (64, plan.chunk)
        return (*maps, self._map(d, plan.workload.operand("d"), plan.out_bytes * 8, length * plan.out_bytes, lines))

    @staticmethod
    def _map(matrix: _Matrix, operand: Operand, bits: int, box_bytes: int, box_lines: int) -> TensorMap:
        """A box has no more rows than a K-major matrix: see TmaLoader."""
        lines = Formula(constant=box_lines)
        if operand.name != "d" and (operand.k_major or bits != 16):
            lines = matrix.lines.units().model_copy(update={"cap": box_lines})
        return TensorMap(
            element="tfloat32" if operand.dtype == "tf32" else _ELEMENTS[bits],  # which rounds as it loads
            address=matrix.address,
            dims=(matrix.length.units(), matrix.lines.units(), Formula(constant=operand.distinct)),
            strides=(matrix.pitch, matrix.batch_stride if operand.distinct > 1 else matrix.pitch),
            box=(Formula(constant=box_bytes * 8 // bits), lines, Formula(constant=1)),
            swizzle=_SWIZZLES.get(box_bytes, 0),
        )
