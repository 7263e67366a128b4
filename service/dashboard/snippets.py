"""Commands and code to copy, which take a page's bundle into a build. A name enters them only quoted."""

import json
import re
from collections.abc import Mapping
from shlex import join, quote

from fastapi import Request

from gemmsmith.service.dashboard import calls
from gemmsmith.service.dashboard.pages import address
from gemmsmith.service.http import access
from gemmsmith.service.models.coverage import Coverage
from gemmsmith.service.models.schemas import Engine
from gemmsmith.service.store.tables import ModelRow
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX, symbols
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import Workload, digest


def of(request: Request, title: str, name: str, workload: Workload, /, **query: str | None) -> dict[str, str]:
    """By language. They fetch the bundle of this page with `query`, and call its function `name`."""
    prefix, folder = _prefix_and_folder(request, title, query)
    url = server(request) + address(f"{request.url.path}/bundle.tar.gz", **query, prefix=prefix)
    token = ' -H "Authorization: Bearer $GEMMSMITH_TOKEN"' * (request.state.caller != access.LOCAL)
    symbol, load = symbols(prefix, [name])[name], f"gemm = gemmsmith.load({folder!r})[{name!r}]"
    return {
        # The archive has no dates: without -m, `make` would take a new bundle for older than its objects.
        "curl": f"mkdir -p {folder} &&\n  curl -fsS{token} {quote(url)} |\n  tar -xzm -C {folder}",
        "CMake": (
            f"add_subdirectory({folder})\n"
            f"target_link_libraries(app PRIVATE {prefix})  # {prefix}.h declares {symbol}(&args)"
        ),
        "Python": f"import gemmsmith\n\n{load}\n{calls.python(workload)}",
        "PyTorch": (
            f"import gemmsmith.torch\n\n{load}\n"
            f"operator = gemmsmith.torch.Operator(gemm)  # which torch.compile can trace\n"
            f"{calls.python(workload, 'operator')}"
        ),
        "C": f'#include "{prefix}.h"\n\n{calls.c(workload, symbol)}',
    }


def of_model(request: Request, model: ModelRow, coverage: Coverage) -> dict[str, str]:
    """They call its first layer. If its functions are those of an engine, they give the bundle to that engine."""
    first, query = coverage.layers[0], coverage.place.query
    general = of(request, model.name, first.name, first.spec.workloads[0], **query)
    if not model.engine:
        return general
    engine, (_, folder) = Engine.model_validate(model.engine), _prefix_and_folder(request, model.name, query)
    if engine.name == "vllm":
        return {"curl": general["curl"], "vLLM, with the checkpoint in MODEL": _vllm(engine, folder)}
    return {"curl": general["curl"], "PyTorch": _pytorch(folder)}


def _pytorch(folder: str) -> str:
    return (
        f"import gemmsmith.torch\n\nbundle = gemmsmith.load({folder!r})\n"
        "gemmsmith.torch.swap(model, bundle)  # for a model that is loaded already\n"
        "# For a quantised checkpoint: model = gemmsmith.torch.from_pretrained(name_or_folder, bundle=bundle)"
    )


def _vllm(engine: Engine, folder: str) -> str:
    words = ["--additional-config", json.dumps({"gemmsmith": {"bundle": folder}})]
    words += ["--tensor-parallel-size", str(engine.tp)] * (engine.tp > 1)
    words += ["--enable-expert-parallel"] * (engine.ep > 1)
    return f'vllm serve "$MODEL" {join(words)}'


def _prefix_and_folder(request: Request, title: str, query: Mapping[str, str | None]) -> tuple[str, str]:
    """Each bundle has its own, so that one program can take any number of them."""
    mark = digest([f"{request.url.path}/bundle.tar.gz", query])[:6]
    return f"gemm_{mark}", f"bundles/{re.sub('[^A-Za-z0-9]+', '_', title)[:40]}_{mark}"


def server(request: Request) -> str:
    return str(request.base_url).rstrip("/")


def bundled_name(name: str, workload: Workload) -> str:
    """A job may have a name that a bundle may not."""
    try:
        symbols(DEFAULT_PREFIX, [name])
    except InvalidInput:
        return workload.default_name
    return name
