"""A plan's launches, as its manifest lists them."""

from gemmsmith.tuner.codegen.call import call_words
from gemmsmith.tuner.codegen.matrix import Matrix, Size, times
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.repacking import PITCH_BYTES, REPACK_THREADS, m_multiple, repacking_of
from gemmsmith.tuner.codegen.side import Side
from gemmsmith.tuner.codegen.source import REDUCE_THREADS
from gemmsmith.tuner.manifest.format import Formula, Launch, Pack, Path, Word
from gemmsmith.tuner.workload.arguments import EXTRAS, arrays_of
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.packing import UNIT_ROWS

ZERO = Formula()
M = Formula(terms=((1, 1),))


class Launches:
    def __init__(self, plan: Plan) -> None:
        self._workload, self._gemm = w, gemm = plan.workload, plan.main
        self.workspace_bytes = ZERO
        self._copies = {side.operand.name: self._copy(side) for side in (gemm.b, gemm.a) if repacking_of(side)}
        slices = plan.schedule.slices_k
        self._partials = self._reserve(M * (w.n * w.batch * slices * gemm.sum_bytes)) if slices > 1 else Word()

    @property
    def paths(self) -> tuple[Path, ...]:
        gemm = self._gemm
        always = [side for side in (gemm.a, gemm.b) if side.repacked]
        if (multiple := m_multiple(gemm.a)) == 1:
            return (self._path(1, always),)
        return self._path(multiple, always), self._path(1, [gemm.a, *always])

    @property
    def alignment(self) -> dict[str, int]:
        alignment = {name: array.alignment for name, array in arrays_of(self._workload).items()}
        return alignment | ({"workspace": 16} if self.workspace_bytes != ZERO else {})

    @property
    def pack(self) -> Pack | None:
        side, w = self._gemm.x, self._workload
        if not side.packing or not w.packed_operand:
            return None
        rows = Size(None if side is self._gemm.a else side.extent)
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

    def _reserve(self, size: Formula) -> Word:
        address = Word(buffer="workspace", value=self.workspace_bytes)
        self.workspace_bytes += size
        return address

    def _copy(self, side: Side) -> Matrix:
        source = Matrix.of(side.operand)
        kept = side.k_major == side.operand.k_major
        lines, length = (source.lines, source.length) if kept else (source.length, source.lines)
        pitch = length.units(PITCH_BYTES * 8 // side.bits) * PITCH_BYTES
        size, distinct = times(pitch, lines.units()), side.operand.distinct
        return Matrix(self._reserve(size * distinct), lines, length, pitch, size if distinct > 1 else ZERO)

    def _path(self, multiple: int, repacked: list[Side]) -> Path:
        gemm, w, s = self._gemm, self._workload, self._gemm.schedule
        x, y = (
            self._copies[side.operand.name] if side in repacked else Matrix.of(side.operand)
            for side in (gemm.x, gemm.y)
        )
        d = Matrix.of(w.operand("d"))
        call = call_words(
            Word(),
            m=Word(value=M),
            x=x.words,
            y=y.words,
            d=d.address,
            d_batch_stride=Word(value=M * w.operand("d").ld if w.stride_d is None else Formula(constant=w.stride_d)),
            partials=self._partials,
            alpha=Word(scalar="alpha"),
            beta=Word(scalar="beta"),
            **{each.name: Word(buffer=each.name) for each in EXTRAS if each.applies(w)},
        )
        tiles = Size(None).units(gemm.a.block * gemm.a.cluster)
        blocks = tiles * (gemm.b.clusters * gemm.cluster * w.batch * s.slices_k)
        main = Launch(
            function="gemm",
            blocks=blocks.model_copy(update={"cap": s.blocks or None}),
            threads=gemm.threads,
            cluster=gemm.cluster,
            shared_bytes=gemm.shared_bytes,
            tensor_maps=gemm.tensor_maps(x, y, d),
            words=call,
        )
        launches = [self._repack(repacked), main] if repacked else [main]
        if s.slices_k > 1:
            rows = max(1, REDUCE_THREADS // (w.n * w.batch))
            blocks = Size(None).units(rows) * ceil_div(rows * w.n * w.batch, REDUCE_THREADS)
            launches.append(Launch(function="reduce", blocks=blocks, threads=REDUCE_THREADS, words=call))
        return Path(m_multiple=multiple, launches=tuple(launches))

    def _repack(self, repacked: list[Side]) -> Launch:
        words: list[Word] = []
        blocks = ZERO
        for side in (self._gemm.a, self._gemm.b):
            if side not in repacked or not (repacking := repacking_of(side)):
                words += [Word()] * 8
                continue
            source, copy = Matrix.of(side.operand), self._copies[side.operand.name]
            words += [*source.words, *copy.words, Word(value=source.lines.units()), Word(value=source.length.units())]
            tiles = times(source.lines.units(repacking.tile_lines), source.length.units(repacking.tile_length))
            blocks += tiles * side.operand.distinct
        return Launch(function="repack", blocks=blocks, threads=REPACK_THREADS, words=tuple(words))
