"""The catalogue's pages."""

from collections import Counter
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.intrins.catalogue import CATALOGUE
from gemmsmith.intrins.dtype import TYPES
from gemmsmith.intrins.lanes import Lanes
from gemmsmith.intrins.ptx import opcode
from gemmsmith.service import catalogue
from gemmsmith.service.dashboard.pages import Paged, PageNumber, PageRoute, render
from gemmsmith.service.errors import NotFound
from gemmsmith.service.kernels import search_terms
from gemmsmith.service.schemas import Filter, Text

router = APIRouter(prefix="/intrinsics", route_class=PageRoute)

MAX_COLUMNS = 64  # a wider fragment only repeats its pattern


@dataclass(frozen=True)
class LaneMap:
    lanes: Lanes
    cells: list[list[tuple[int, int]]]  # the thread and the element that hold each place

    @classmethod
    def of(cls, lanes: Lanes) -> "LaneMap":
        rows, columns = lanes.shape
        owners = {lanes.place(t, e): (t, e) for t in range(lanes.threads) for e in range(lanes.elements)}
        return cls(lanes, [[owners[row, column] for column in range(min(columns, MAX_COLUMNS))] for row in range(rows)])


@router.get("")
def catalogue_page(
    request: Request, q: Filter = "", family: Filter = "", arch: Filter = "", dtype: Filter = "", page: PageNumber = 1
) -> Response:
    entries = catalogue.entries({"dtype": dtype} if dtype else {}, arch, ["*"])
    for word in search_terms.split(q):
        entries = catalogue.described_by(word, entries)
    return render(
        request,
        "intrinsics.html",
        families=Counter(entry.family for entry in entries),
        paged=Paged.cut(page, [entry for entry in entries if family in ("", entry.family)]),
        catalogue=CATALOGUE,
        archs=ARCHS,
        types=TYPES,
    )


@router.get("/{name}")
def intrinsic_page(request: Request, name: Text) -> Response:
    if not (intrinsic := CATALOGUE.get(name)):
        raise NotFound(f"no intrinsic is named {name}")
    return render(
        request,
        "intrinsic.html",
        intrinsic=intrinsic,
        opcode=opcode(intrinsic),
        archs=[arch.name for arch in ARCHS.values() if intrinsic.exists_on(arch)],
        maps={operand: LaneMap.of(lanes) for operand, lanes in sorted(intrinsic.lanes.items())},
    )
