"""Commands and code to copy, which take one kernel into a build. A name enters them only quoted."""

import json
from shlex import quote

from gemmsmith.service.dashboard.results import Result
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX, symbols
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import Workload

FOLDER = "kernels"


def of(result: Result, server: str, *, token: bool) -> dict[str, str]:
    """By title."""
    try:
        name, symbol = symbols(DEFAULT_PREFIX, [result.name]).popitem()
    except InvalidInput:  # a job may have a name that a bundle may not
        name, symbol = symbols(DEFAULT_PREFIX, [result.workload.default_name]).popitem()
    return {
        "curl": _curl(name, result.id, server, token=token),
        "CMake": (
            f"add_subdirectory({FOLDER})\n"
            f"target_link_libraries(app PRIVATE {DEFAULT_PREFIX})  # {DEFAULT_PREFIX}.h declares {symbol}(&args)"
        ),
        "Python": f"import gemmsmith\n\ngemm = gemmsmith.load({FOLDER!r})[{name!r}]\n{_call(result.workload)}",
    }


def _curl(name: str, kernel_id: str, server: str, *, token: bool) -> str:
    curl = "curl -fsS" + ' -H "Authorization: Bearer $GEMMSMITH_TOKEN"' * token
    body = json.dumps({"kernels": [{"name": name, "id": kernel_id}]})
    return (
        f"bundle=$({curl} {quote(server)}/v1/bundles -H 'Content-Type: application/json' \\\n"
        f"  -d {quote(body)} | grep -oE '/v1/blobs/[0-9a-f]{{64}}' | head -n 1)\n"
        f'mkdir -p {FOLDER} && {curl} {quote(server)}"$bundle" | tar -xz -C {FOLDER}'
    )


def _call(w: Workload) -> str:
    packing = f"q, scales=scales{', zeros=zeros' * w.zero_point}" if w.group_size else "dense"
    extras = {"bias": w.bias, "c": w.add_c, "a_scale": w.scale != "none", "b_scale": w.scale != "none"}
    arguments = ["a", "b", *(f"{name}={name}" for name, needed in extras.items() if needed)]
    arguments += ["beta=1"] * w.add_c
    pack = f"{w.packed_operand} = gemm.pack({packing})  # once\n" if w.packed_operand else ""
    return f"{pack}d = gemm({', '.join(arguments)})"
