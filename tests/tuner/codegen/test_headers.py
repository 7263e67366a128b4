"""An editor can open any file in `kernels/`, and a stored source needs none of them."""

import re
from importlib.resources import files

import pytest
from cuda.bindings import nvrtc

from gemmsmith.tuner.codegen.amalgamation import kernel_file
from gemmsmith.tuner.codegen.fingerprint import panel
from gemmsmith.tuner.codegen.parameters import CALL, LAYER, PACKER, PREPARING
from gemmsmith.tuner.codegen.source import generate

FOLDER = files("gemmsmith.tuner.codegen").joinpath("kernels")
HEADERS = sorted(file.name for file in FOLDER.iterdir() if file.name.endswith(".cuh"))
STRUCTS = CALL, LAYER, PACKER, PREPARING
# X stands for Y too, and RepackA for RepackB.
EXAMPLE_OF = {"Y": "X", "RepackB": "RepackA"}


def declared(header):
    """Its constants, aliases and macros, each with the struct that it is in. Not the instructions' wrappers."""
    names, struct = set(), ""
    for line in header.splitlines():
        if opened := re.match(r"struct (\w+) \{", line):
            struct = EXAMPLE_OF.get(opened[1], opened[1])
        elif line == "};":
            struct = ""
        elif name := re.match(r" *(?:(?:static )?constexpr \w+|using|#define) (\w+)", line):
            names.add((struct, name[1]))
    wrapper = re.compile(r"[a-z]|ExampleIntrinsic")
    return {(struct, name) for struct, name in names if not (wrapper.match(struct) or re.fullmatch(r"Width\d+", name))}


@pytest.mark.parametrize("name", HEADERS)
def test_a_header_includes_what_it_uses(name):
    options = [b"-arch=sm_90a", b"-std=c++20", b"--minimal", b"--no-cache", b"--fdevice-syntax-only", b"-w"]
    options.append(f"-I{FOLDER}".encode())
    _, program = nvrtc.nvrtcCreateProgram(f'#include "{name}"\n'.encode() * 2, b"alone.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert not int(status), log.decode()


def test_the_example_header_declares_exactly_what_is_generated():
    example, sources = kernel_file("generated_constants.cuh"), "".join(map(generate, panel()))
    generated = re.findall(r"^// generated_constants\.cuh\n(.*?)^// \w+\.cuh$", sources, re.MULTILINE | re.DOTALL)
    assert declared("".join(generated)) == declared(example)
    for struct in STRUCTS:  # the example may lack members that only a generated epilogue reads
        first, *members = struct.declaration.splitlines()
        shown = example.split(f"{first}\n")[1].split("\n};")[0].splitlines()
        assert {line for line in shown if "tensor" not in line} <= set(members)


def test_a_kernels_source_includes_nothing_and_has_no_example():
    for source in map(generate, panel()):
        assert not re.search(r"#\s*include|#pragma once|for an editor", source)
