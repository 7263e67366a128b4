"""The PTX of each intrinsic, wrapped in a C++ struct of the same name with a static `run`.

The wrappers use the integer aliases and the `Coordinate` of the kernels' `types.cuh`, and no CUDA header.
"""

from dataclasses import dataclass
from functools import cache

from gemmsmith.intrins.dtype import DTYPES, Type
from gemmsmith.intrins.intrinsic import AccumulatorMove, FragmentLoad, Intrinsic, MatrixMove, Multiply
from gemmsmith.intrins.lanes import Lanes

_CONSTRAINTS = {"u32": "r", "u64": "l", "float": "f", "double": "d"}


@dataclass(frozen=True)
class Form:
    """How a multiply finds its operands, where the instruction itself must be told."""

    a_k_major: bool = True
    b_k_major: bool = True
    a_in_registers: bool = False  # wgmma only


class _Asm:
    """Numbers the operands of one asm statement. Outputs must be declared first."""

    def __init__(self) -> None:
        self._parameters: list[str] = []
        self._outputs: list[str] = []
        self._inputs: list[str] = []

    def scalar(self, ctype: str, name: str) -> str:
        self._parameters.append(f"{ctype} {name}")
        return self._add("", ctype, name)

    def array(self, ctype: str, name: str, count: int, mode: str = "", *, braces: bool = True) -> str:
        self._parameters.append(f"{'' if mode else 'const '}{ctype} *{name}")
        operands = ", ".join(self._add(mode, ctype, f"{name}[{i}]") for i in range(count))
        return f"{{{operands}}}" if braces else operands

    def _add(self, mode: str, ctype: str, value: str) -> str:
        (self._outputs if mode else self._inputs).append(f'"{mode}{_CONSTRAINTS[ctype]}"({value})')
        return f"%{len(self._outputs) + len(self._inputs) - 1}"

    def function(self, text: str, *, touches_memory: bool) -> str:
        volatile, clobber = (" volatile", ' : "memory"') if touches_memory else ("", "")
        return (
            f"  static __device__ __forceinline__ void run({', '.join(self._parameters)}) {{\n"
            f'    asm{volatile}("{text}"\n'
            f"        : {', '.join(self._outputs)}\n"
            f"        : {', '.join(self._inputs)}{clobber});\n"
            "  }\n"
        )


def opcode(intrinsic: Intrinsic, form: Form = Form()) -> str:
    """The instruction, without operands. Fills and mma's store are plain moves, and have none."""
    match intrinsic:
        case Multiply():
            return _multiply_opcode(intrinsic, form)
        case MatrixMove(family=family, count=count, transposed=transposed):
            return f"{family}.sync.aligned.m8n8.x{count}{'.trans' if transposed else ''}.shared.b16"
        case FragmentLoad(operand=operand, layout=layout, shape=shape, type=dtype):
            return f"wmma.load.{operand}.sync.aligned.{layout}.{shape}.shared.{dtype}"
        case AccumulatorMove(family="wmma_store", shape=shape, type=dtype):
            return f"wmma.store.d.sync.aligned.row.{shape}.shared.{dtype}"
    return ""


def _multiply_opcode(multiply: Multiply, form: Form) -> str:
    shape, a, b, d = multiply.shape, multiply.a, multiply.b, multiply.d
    layouts = f"{'row' if form.a_k_major else 'col'}.{'col' if form.b_k_major else 'row'}"
    return {
        "fma": f"fma.rn.{d}",
        "dp4a": f"dp4a.{a[0]}32.{b[0]}32",
        "wmma": f"wmma.mma.sync.aligned.{layouts}.{shape}.{d}{'' if a == 'f16' else f'.{a}.{b}'}.{d}",
        "mma": f"mma.sync.aligned.{shape}.row.col.{d}.{a}.{b}.{d}",
        "mma_sp": f"mma.sp::ordered_metadata.sync.aligned.{shape}.row.col.{d}.{a}.{b}.{d}",
        "wgmma": f"wgmma.mma_async.sync.aligned.{shape}.{d}.{a}.{b}",
        "wgmma_sp": f"wgmma.mma_async.sp.sync.aligned.{shape}.{d}.{a}.{b}",
    }[multiply.family]


@cache
def wrapper(intrinsic: Intrinsic, form: Form = Form()) -> str:
    """CUDA source of the struct that runs `intrinsic`."""
    match intrinsic:
        case Multiply():
            body = _facts(intrinsic) + (_warpgroup if intrinsic.threads == 128 else _synchronous)(intrinsic, form)
        case MatrixMove():
            body = f"  static constexpr int COUNT = {intrinsic.count};\n" + _matrix_move(intrinsic)
        case FragmentLoad():
            body = _fragment_load(intrinsic)
        case _:
            assert isinstance(intrinsic, AccumulatorMove)
            body = _fill(intrinsic) if intrinsic.family.endswith("fill") else _store(intrinsic)
    return f"struct {intrinsic.name} {{\n{body}}};\n"


def register_type(dtype: Type) -> str:
    """Narrower types travel packed in a u32."""
    return {"f64": "double", "f32": "float"}.get(dtype, "u32")


def _facts(multiply: Multiply) -> str:
    m, n, k = multiply.shape
    a, b, d = multiply.registers("a"), multiply.registers("b"), multiply.registers("d")
    return (
        f"  static constexpr int M = {m}, N = {n}, K = {k}, A_REGISTERS = {a}, B_REGISTERS = {b}, D_REGISTERS = {d};\n"
        f"  using Input = {register_type(multiply.a)};\n"
        f"  using Accumulator = {register_type(multiply.d)};\n"
    ) + "".join(_coordinate(operand, lanes) for operand, lanes in multiply.lanes.items() if multiply.threads > 1)


def _coordinate(operand: str, lanes: Lanes) -> str:
    rows, columns = [], []
    for index, digits in (("thread", lanes.by_thread), ("element", lanes.by_element)):
        weight = 1
        for digit in (digit for digit in digits if digit.radix > 1):
            value = f"{index} / {weight} % {digit.radix}"
            rows += [f"{value} * {digit.rows}"] if digit.rows else []
            columns += [f"{value} * {digit.columns}"] if digit.columns else []
            weight *= digit.radix
    return (
        f"  static __device__ Coordinate {operand}_coordinate(u32 thread, u32 element) {{\n"
        f"    return {{{' + '.join(rows)}, {' + '.join(columns)}}};\n"
        "  }\n"
    )


def _synchronous(multiply: Multiply, form: Form) -> str:
    asm, braces, source = _Asm(), multiply.threads > 1, register_type(multiply.a)
    d = asm.array(register_type(multiply.d), "d", multiply.registers("d"), "+", braces=braces)
    a = asm.array(source, "a", multiply.registers("a"), braces=braces)
    b = asm.array(source, "b", multiply.registers("b"), braces=braces)
    metadata = f", {asm.scalar('u32', 'metadata')}, 0" if multiply.sparse else ""
    return asm.function(f"{opcode(multiply, form)} {d}, {a}, {b}, {d}{metadata};", touches_memory=False)


def _warpgroup(multiply: Multiply, form: Form) -> str:
    asm = _Asm()
    operands = [
        asm.array(register_type(multiply.d), "d", multiply.registers("d"), "+"),
        asm.array("u32", "a", multiply.registers("a")) if form.a_in_registers else asm.scalar("u64", "a"),
        asm.scalar("u64", "b"),
    ]
    accumulate = asm.scalar("u32", "accumulate")
    operands += [asm.scalar("u32", "metadata"), "0", "p"] if multiply.sparse else ["p"]
    if not DTYPES[multiply.a].integer:
        operands += ["1", "1"]  # the signs of A and B
    if multiply.transposes:
        in_memory = [form.b_k_major] if form.a_in_registers else [form.a_k_major, form.b_k_major]
        operands += ["0" if k_major else "1" for k_major in in_memory]
    text = f"{{.reg .pred p; setp.ne.u32 p, {accumulate}, 0; {opcode(multiply)} {', '.join(operands)};}}"
    return asm.function(text, touches_memory=True)


def _matrix_move(move: MatrixMove) -> str:
    asm, loads = _Asm(), move.family == "ldmatrix"
    registers, row = asm.array("u32", "matrices", move.count, "=" if loads else ""), asm.scalar("u32", "row_address")
    operands = f"{registers}, [{row}]" if loads else f"[{row}], {registers}"
    return asm.function(f"{opcode(move)} {operands};", touches_memory=True)


def _fragment_load(load: FragmentLoad) -> str:
    asm = _Asm()
    fragment = asm.array("u32", "fragment", load.registers, "=")
    address, stride = asm.scalar("u32", "address"), asm.scalar("u32", "stride")
    return asm.function(f"{opcode(load)} {fragment}, [{address}], {stride};", touches_memory=True)


def _fill(fill: AccumulatorMove) -> str:
    ctype = register_type(fill.type)
    return (
        f"  static __device__ __forceinline__ void run({ctype} *d, {ctype} value) {{\n"
        f"    UNROLL for (int i = 0; i < {fill.registers}; i++) d[i] = value;\n"
        "  }\n"
    )


def _store(store: AccumulatorMove) -> str:
    """Stores take a row-major tile with its stride in elements. Each pair of f16 sums moves as one register."""
    ctype = register_type(store.type)
    if store.family == "wmma_store":
        asm = _Asm()
        d = asm.array(ctype, "d", store.registers)
        address, stride = asm.scalar("u32", "address"), asm.scalar("u32", "stride")
        return asm.function(f"{opcode(store)} [{address}], {d}, {stride};", touches_memory=True)
    packed = 2 if store.type == "f16" else 1
    return _coordinate("d", store.lanes["d"]) + (
        f"  static __device__ __forceinline__ void run(const {ctype} *d, void *tile, u32 stride) {{\n"
        f"    UNROLL for (int i = 0; i < {store.registers}; i++) {{\n"
        f"      const Coordinate at = d_coordinate(threadIdx.x, i * {packed});\n"
        f"      static_cast<{ctype} *>(tile)[(at.row * stride + at.column) / {packed}] = d[i];\n"
        "    }\n"
        "  }\n"
    )
