"""Commands and code to copy, which take a page's bundle into a build. A name enters them only quoted."""

import re
from shlex import quote

from fastapi import Request

from gemmsmith.service.dashboard import calls
from gemmsmith.service.dashboard.pages import address
from gemmsmith.service.http import access
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX, symbols
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import Workload, digest


def of(request: Request, title: str, name: str, workload: Workload, /, **query: str | None) -> dict[str, str]:
    """By language. They fetch the bundle of this page with `query`, and call its function `name`.

    Each bundle has a folder and a prefix of its own, so that one program can take any number of them.
    """
    path = f"{request.url.path}/bundle.tar.gz"
    mark = digest([path, query])[:6]
    prefix, folder = f"gemm_{mark}", f"bundles/{re.sub('[^A-Za-z0-9]+', '_', title)[:40]}_{mark}"
    url = server(request) + address(path, **query, prefix=prefix)
    token = ' -H "Authorization: Bearer $GEMMSMITH_TOKEN"' * (request.state.caller != access.LOCAL)
    return {
        # The archive has no dates: without -m, `make` would take a new bundle for older than its objects.
        "curl": f"mkdir -p {folder} &&\n  curl -fsS{token} {quote(url)} |\n  tar -xzm -C {folder}",
        "CMake": (
            f"add_subdirectory({folder})\n"
            f"target_link_libraries(app PRIVATE {prefix})  # {prefix}.h declares {symbols(prefix, [name])[name]}(&args)"
        ),
        "Python": f"import gemmsmith\n\ngemm = gemmsmith.load({folder!r})[{name!r}]\n{calls.python(workload)}",
    }


def server(request: Request) -> str:
    return str(request.base_url).rstrip("/")


def bundled_name(name: str, workload: Workload) -> str:
    """A job may have a name that a bundle may not."""
    try:
        symbols(DEFAULT_PREFIX, [name])
    except InvalidInput:
        return workload.default_name
    return name
