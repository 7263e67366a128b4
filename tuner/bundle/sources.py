"""A bundle's header, launcher and build files."""

from collections.abc import Collection, Mapping, Sequence

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from gemmsmith.intrins.arch import ISOLATED
from gemmsmith.tuner.bundle.names import TEMPLATES, symbols
from gemmsmith.tuner.bundle.tables import INPUTS, argument_table, cubin_words, function_table, kernel_table
from gemmsmith.tuner.manifest.kernel import Entry, Kernel
from gemmsmith.tuner.workload.arguments import FIELD_EXTRAS, STANDARD_ARGUMENTS, extras_of

_templates = Environment(
    loader=FileSystemLoader(TEMPLATES), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
)


def sources(functions: Mapping[str, Sequence[Entry]], kernels: Sequence[Kernel], prefix: str) -> dict[str, str]:
    variables = {kernel.manifest.id: f"kernel{index}" for index, kernel in enumerate(kernels)}
    launches = [launch for kernel in kernels for launch in kernel.manifest.launches]
    packs = {name: list(entries[0].kernel.manifest.packs) for name, entries in functions.items()}
    named = symbols(prefix, functions, packing_down=[name for name in functions if "down" in packs[name]])
    values = {
        "prefix": prefix,
        "verbatim": lambda name: (TEMPLATES / name).read_text(encoding="utf-8").rstrip(),
        "arguments": STANDARD_ARGUMENTS,
        "isolated_archs": ISOLATED,
        "inputs": INPUTS,
        "argument_table": argument_table(),
        "max_tensor_maps": max(1, *(len(launch.tensor_maps) for launch in launches)),
        "max_words": max(len(launch.words) for launch in launches),
        "kernels": [
            {
                "id": kernel.manifest.id,
                "cubin": cubin_words(kernel.cubin),
                "table": kernel_table(kernel.manifest, f"cubin{index}"),
            }
            for index, kernel in enumerate(kernels)
        ],
        "functions": [
            {
                "symbol": symbol,
                "summary": _summary(functions[name]),
                "sizes": _sizes(symbol, functions[name], named.values()),
                "packs": packs[name],
                "table": function_table(functions[name], variables),
            }
            for name, symbol in named.items()
        ],
    }
    paths = {"bundle.h": f"{prefix}.h", "bundle.c": f"{prefix}.c"}
    return {
        paths.get(name, name): _templates.get_template(f"{name}.jinja").render(values)
        for name in (*paths, "CMakeLists.txt", "BUILD.bazel")
    }


def _sizes(symbol: str, entries: Sequence[Entry], taken: Collection[str]) -> dict[str, int]:
    """A function that is itself named like one of these keeps its name."""
    workload = entries[0].kernel.manifest.workload
    return {
        name: size for name, size in ((f"{symbol}_N", workload.n), (f"{symbol}_K", workload.k)) if name not in taken
    }


def _summary(entries: Sequence[Entry]) -> str:
    manifests = [kernel.manifest for kernel, _ in entries]
    workload = manifests[0].workload
    always = workload.model_dump(include={"n", "k", "a_dtype", "b_dtype", "out_dtype", "a_layout", "b_layout"})
    shown = {key: value for key, value in (always | workload.fields()).items() if key not in ("m", "epilogue")}
    fields = [f"{key}={str(value).lower()}" for key, value in shown.items()]
    fields += ["and the epilogue in its manifest"] * bool(workload.epilogue)
    archs = ", ".join(dict.fromkeys(manifest.arch for manifest in manifests))
    drafts = (
        " It has drafts: compiled, but never run." if any(manifest.status == "draft" for manifest in manifests) else ""
    )
    named = ", ".join(argument.keyword for argument in extras_of(workload) if argument not in FIELD_EXTRAS)
    tensors = f" Its table of tensors has {named}." if named else ""
    if numbers := ", ".join(workload.epilogue_graph.number_slots):
        tensors += f" Its table of numbers has {numbers}."
    return f"{' '.join(fields)}, for {archs}.{tensors}{drafts}"
