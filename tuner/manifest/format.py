"""The manifest: all that a launcher or a person needs to know about a kernel. docs/formats.md is its reference."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    WrapSerializer,
    field_validator,
)

from gemmsmith.tuner.epilogue.graph import NUMBER_SLOTS, TENSOR_SLOTS
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.manifest.versions import FORMAT, TooNew, readable, unwritten
from gemmsmith.tuner.workload.arguments import STANDARD_ARGUMENTS
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div

CERTIFICATION = 2  # rises whenever certification learns to catch more; docs/tuning.md says what each covers

BUFFERS = (
    *(argument.name for argument in STANDARD_ARGUMENTS),
    *TENSOR_SLOTS,
    "workspace",
    "source",
    "scales",
    "zeros",
    "order",
    "packed",
    "fault",
)
DOUBLES = ("alpha", "beta", *NUMBER_SLOTS)
SCALARS = (*DOUBLES, "types", "row_stride", "k_stride")
if TYPE_CHECKING:
    Buffer = str
    Scalar = str
else:
    Buffer, Scalar = Literal[BUFFERS], Literal[SCALARS]
Status = Literal["verified", "draft", "revoked"]


class Value(BaseModel):
    model_config = ConfigDict(frozen=True)


class Formula(Value):
    """A function of M that never falls: min(cap, constant + the sum over terms of scale * ceil(m / step))."""

    constant: int = 0
    terms: tuple[tuple[int, int], ...] = ()  # (scale, step)
    cap: int | None = None

    def __call__(self, m: int) -> int:
        value = self.constant
        for scale, step in self.terms:
            value += scale * ceil_div(m, step)
        return value if self.cap is None else min(value, self.cap)

    def __add__(self, other: "Formula") -> "Formula":
        if self.cap is None and other.cap is None:
            return Formula(constant=self.constant + other.constant, terms=self.terms + other.terms)
        if self.terms and other.terms:
            raise ValueError("a formula with a cap can take only a constant")
        varying, shift = (other, self(0)) if other.terms else (self, other(0))
        cap = None if varying.cap is None else varying.cap + shift
        return Formula(constant=varying.constant + shift, terms=varying.terms, cap=cap)

    def __mul__(self, factor: int) -> "Formula":
        if factor < 0:
            raise ValueError("a formula never falls")
        terms = tuple((scale * factor, step) for scale, step in self.terms)
        return Formula(constant=self.constant * factor, terms=terms, cap=self.cap and self.cap * factor)


class Word(Value):
    """Eight bytes of a kernel's argument: `value`, plus the address of `buffer`; or else the call's `scalar`.

    alpha, beta and an epilogue's numbers are doubles, and the rest 64-bit integers. `types` has the bit of each
    argument that comes in its alternative type. The strides, of the source of `pack`, count elements, or FP4's bytes.
    """

    value: Formula = Formula()
    buffer: Buffer | None = None
    scalar: Scalar | None = None


class TensorMap(Value):
    """The arguments of cuTensorMapEncodeTiled, with unit element strides, no interleave and 128-byte L2 promotion."""

    element: Literal["uint8", "uint16", "uint32", "tfloat32"]
    address: Word
    dims: tuple[Formula, Formula, Formula]
    strides: tuple[Formula, Formula]
    box: tuple[Formula, Formula, Formula]
    swizzle: Literal[0, 32, 64, 128]


class Launch(Value):
    """The kernel's parameters are each tensor map (128 zero bytes for None), and then one struct of the words."""

    function: str
    blocks: Formula
    threads: int
    cluster: int = 1
    shared_bytes: int = 0
    tensor_maps: tuple[TensorMap | None, ...] = ()
    words: tuple[Word, ...]


class Path(Value):
    """A call takes the first path that takes its M. The last takes any."""

    m_multiple: int
    max_m: int | None = Field(default=None, exclude_if=lambda value: value is None)
    launches: tuple[Launch, ...]


class Pack(Value):
    """`fault` is 8 bytes, all ones before the launch; after it, any other value is the first bad row * K + k.

    K is the packed matrix's own, and rows are counted through all groups.
    """

    operand: Literal["a", "b", "down"]
    bytes: Formula
    launch: Launch


class Resources(Value):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    threads: int


class Provenance(Value):
    generator: str
    compiler: str
    flags: tuple[str, ...]
    source_sha256: str


class Measurement(Value):
    """How a verified kernel's figures came about."""

    baseline: str | None  # what `baseline_us` timed
    checks: tuple[str, ...]
    driver: str
    trials: int
    tuning_seconds: float
    contended: bool = False  # another process was using the GPU
    routing: str | None = Field(default=None, exclude_if=lambda value: value is None)  # that groups were timed on
    certification: int = 1  # the latest that the kernel has passed


def _written(workload: Workload, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
    """A return type would take the place of Workload's schema in OpenAPI."""
    left_out = unwritten(workload)
    return {name: value for name, value in dump(workload).items() if name not in left_out}


def _written_schedule(schedule: Schedule, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
    left_out = schedule.unwritten
    return {name: value for name, value in dump(schedule).items() if name not in left_out}


class Manifest(Value):
    format: int = 1
    id: str
    status: Status = "draft"
    stale: bool = False
    workload: Annotated[Workload, BeforeValidator(readable), WrapSerializer(_written)]
    schedule: Annotated[Schedule, WrapSerializer(_written_schedule)]
    intrinsics: tuple[str, ...]
    arch: str
    gpu: str | None = None
    sha256: str
    time_us: float | None = None
    baseline_us: float | None = None
    speedup: float | None = None
    measurement: Measurement | None = None
    notes: tuple[str, ...] = ()  # what a person should know before using it
    max_m: int
    alignment: dict[str, int]  # bytes, for the address of each buffer that a call must give
    workspace_bytes: Formula
    paths: tuple[Path, ...]
    pack_format: str | None = None
    pack: Pack | None = None
    down_pack_format: str | None = Field(default=None, exclude_if=lambda value: value is None)
    down_pack: Pack | None = Field(default=None, exclude_if=lambda value: value is None)
    resources: Resources
    provenance: Provenance

    @property
    def packs(self) -> dict[str, tuple[Pack, str]]:
        """Each packed operand's pack and format."""
        both = (self.pack, self.pack_format), (self.down_pack, self.down_pack_format)
        return {pack.operand: (pack, name or "") for pack, name in both if pack}

    @property
    def launches(self) -> list[Launch]:
        """Of every path, and of packing."""
        packs = [pack.launch for pack, _ in self.packs.values()]
        return [*(launch for path in self.paths for launch in path.launches), *packs]

    @property
    def symbols(self) -> dict[str, int]:
        """The most shared memory that each function is launched with."""
        launches = self.launches
        return {
            name: max(launch.shared_bytes for launch in launches if launch.function == name)
            for name in dict.fromkeys(launch.function for launch in launches)
        }

    def path(self, m: int) -> Path:
        return next(path for path in self.paths if m % path.m_multiple == 0 and (path.max_m is None or m <= path.max_m))

    @field_validator("format")
    @classmethod
    def _known(cls, found: int) -> int:
        if found > FORMAT:
            raise TooNew(f"a manifest of format {found}")
        return found
