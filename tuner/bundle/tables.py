"""Manifests as the C initialisers of the structs in `templates/manifest.h`."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from textwrap import indent

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.manifest.format import BUFFERS, SCALARS, Formula, Launch, Manifest, Pack, Path, TensorMap, Word
from gemmsmith.tuner.manifest.kernel import Entry, shared_bytes_of
from gemmsmith.tuner.workload.arguments import (
    FACTORS,
    NAMED_EXTRAS,
    STANDARD_ARGUMENTS,
    Argument,
    distinct_pairs,
    epilogue_arguments,
)
from gemmsmith.tuner.workload.fields import Workload

INPUTS = [f"INPUT_{name.upper()}" for name in (*BUFFERS, *SCALARS)]
_LINE = 100


def argument_table() -> str:
    return _braces(map(_argument, STANDARD_ARGUMENTS))


def _argument(argument: Argument) -> str:
    """An epilogue's names are identifiers, which need no escaping."""
    named = argument.tensor or argument in NAMED_EXTRAS
    return _struct(
        name=f'"{argument.keyword}"' if named else None,
        offset=None if named else f"offsetof(gemmsmith_args, {argument.name})",
        input=_input(argument.name),
        needed=str(argument.needed).lower(),
        factor=str(argument.name in FACTORS).lower(),
        flag=argument.alternative and f"GEMMSMITH_{argument.alternative.flag}",
        other_alignment=argument.alternative and argument.alternative.element_bytes,
    )


def cubin_words(cubin: bytes) -> str:
    """Words give the alignment of an ELF file, and compile several times faster than bytes."""
    words = [f"{word:#x}," for (word,) in struct.iter_unpack("<Q", cubin + bytes(-len(cubin) % 8))]
    return "\n".join("".join(line) for line in zip_longest(*[iter(words)] * 6, fillvalue=""))


def kernel_table(manifest: Manifest, cubin: str) -> str:
    shared_bytes = manifest.symbols
    symbols = list(shared_bytes)
    alignment = manifest.alignment | _pack_alignment(manifest)
    return _struct(
        arch=manifest.arch.removeprefix("sm_"),
        shared_bytes=shared_bytes_of(manifest),
        cubin=cubin,
        **_array("symbols", "Symbol", (_braces([f'"{name}"', size]) for name, size in shared_bytes.items())),
        alignment=_braces(f"[{_input(buffer)}] = {size}" for buffer, size in sorted(alignment.items())),
        workspace_bytes=_formula(manifest.workspace_bytes),
        **_array("paths", "Path", (_path(path, symbols) for path in manifest.paths)),
        packs=manifest.pack and _braces(_pack(pack, manifest.workload, symbols) for pack, _ in manifest.packs.values()),
    )


def function_table(entries: Sequence[Entry], kernels: Mapping[str, str]) -> str:
    """`kernels` has the C variable of each id."""
    manifest = entries[0].kernel.manifest
    lines = (_braces([f"&{kernels[kernel.manifest.id]}", max_m]) for kernel, max_m in entries)
    graph = manifest.workload.epilogue_graph
    numbers = (_braces([f'"{name}"', _input(slot)]) for name, slot in graph.number_slots.items())
    return _struct(
        **_array("entries", "Entry", lines),
        **_array("tensors", "Argument", map(_argument, epilogue_arguments(graph))),
        **_array("numbers", "Number", numbers),
        **_array("distinct", "Pair", (_braces(map(_input, pair)) for pair in distinct_pairs(manifest.workload))),
        k=manifest.workload.k,
        integer=int(DTYPES[manifest.workload.out_dtype].integer),
        packed_operand=manifest.pack and _input(manifest.pack.operand),
        pack_format=f'"{manifest.pack_format or ""}"',
    )


def _pack_alignment(manifest: Manifest) -> dict[str, int]:
    """Arrays have their elements' alignment by construction, but pointers need checking."""
    if not manifest.pack:
        return {}
    operand, w = manifest.pack.operand, manifest.workload
    value, scale = DTYPES[w.a_dtype if operand == "a" else w.b_dtype].bytes(1), DTYPES[w.given_a_dtype].bytes(1)
    sizes = {"source": value, "scales": 1 if w.scale_dtype else scale, "zeros": scale, "order": 4}
    used = {word.buffer for word in manifest.pack.launch.words}
    return {name: size for name, size in sizes.items() if name in used} | {"packed": manifest.alignment[operand]}


def _pack(pack: Pack, workload: Workload, symbols: list[str]) -> str:
    w = workload.down if pack.operand == "down" else workload
    dense = {"rows": w.k // 2 if w.b_dtype == "e2m1" else w.k, "columns": w.b_columns} if w.groups > 1 else {}
    return _struct(bytes=_formula(pack.bytes), launch=_launch(pack.launch, symbols), k=w.k, **dense)


def _path(path: Path, symbols: list[str]) -> str:
    launches = (_launch(launch, symbols) for launch in path.launches)
    max_m = "INT64_MAX" if path.max_m is None else path.max_m
    return _struct(m_multiple=path.m_multiple, max_m=max_m, **_array("launches", "Launch", launches))


def _launch(launch: Launch, symbols: list[str]) -> str:
    return _struct(
        function=symbols.index(launch.function),
        blocks=_formula(launch.blocks),
        threads=launch.threads,
        cluster=launch.cluster,
        shared_bytes=launch.shared_bytes,
        **_array("tensor_maps", "TensorMap", map(_tensor_map, launch.tensor_maps)),
        **_array("words", "Word", map(_word, launch.words)),
    )


def _tensor_map(tensor_map: TensorMap | None) -> str:
    if not tensor_map:
        return _struct(used="false")
    return _struct(
        used="true",
        element=f"ELEMENT_{tensor_map.element.upper()}",
        swizzle=f"SWIZZLE_{tensor_map.swizzle}",
        address=_word(tensor_map.address),
        dims=_braces(map(_formula, tensor_map.dims)),
        strides=_braces(map(_formula, tensor_map.strides)),
        box=_braces(map(_formula, tensor_map.box)),
    )


def _word(word: Word) -> str:
    value = None if word.value == Formula() else _formula(word.value)
    return _struct(input=_input(word.buffer or word.scalar), value=value)


def _formula(formula: Formula) -> str:
    terms = _array("terms", "Term", map(_braces, formula.terms))
    return _struct(constant=formula.constant, **terms, cap=formula.cap, capped=None if formula.cap is None else "true")


def _input(name: str | None) -> str:
    return f"INPUT_{name.upper()}" if name else "NO_INPUT"


def _array(field: str, kind: str, items: Iterable[str]) -> dict[str, object]:
    """C has no empty arrays, so one is left as the null pointer and zero count that a struct starts with."""
    members = list(items)
    return {field: f"(const {kind}[]){_braces(members)}", f"{field}_count": len(members)} if members else {}


def _struct(**fields: object) -> str:
    return _braces(f".{name} = {value}" for name, value in fields.items() if value is not None)


def _braces(items: Iterable[object]) -> str:
    members = list(map(str, items))
    if len(line := ", ".join(members)) <= _LINE:
        return f"{{{line}}}"
    return "{\n" + indent("".join(f"{member},\n" for member in members), "  ") + "}"
