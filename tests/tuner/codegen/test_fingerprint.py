"""The code generator's fingerprint follows what changes a binary or its launch, and nothing else."""

from dataclasses import replace
from importlib.resources import files

import pytest

from gemmsmith.intrins.arch import ARCHS, Arch
from gemmsmith.intrins.catalogue import MULTIPLIES
from gemmsmith.intrins.ptx import wrapper
from gemmsmith.tuner.codegen import amalgamation, fingerprint, launches, source
from gemmsmith.tuner.codegen.fingerprint import codegen_fingerprint, panel


def edit_kernels(patch, old, new):
    original = amalgamation.kernel_file
    patch.setattr(amalgamation, "kernel_file", lambda name: original(name).replace(old, new))


CHANGES = {
    "code": lambda patch: edit_kernels(patch, "threadIdx.x / 32", "threadIdx.x / 64"),
    "assembly": lambda patch: edit_kernels(patch, "griddepcontrol.wait;", "griddepcontrol.wait; // "),
    "instruction": lambda patch: patch.setattr(
        fingerprint, "wrapper", lambda intrinsic: wrapper(intrinsic).replace(".x1", ".x2")
    ),
    "launch": lambda patch: patch.setattr(launches, "REDUCE_THREADS", 128),
    "flags": lambda patch: patch.setattr(fingerprint, "FLAGS", ("--use_fast_math",)),
    "target": lambda patch: patch.setattr(Arch, "compiler_target", "sm_90"),
    "shared memory": lambda patch: patch.setitem(ARCHS, "sm_86", replace(ARCHS["sm_86"], shared_bytes=65536)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_binary_or_a_launch_changes_the_fingerprint(change, monkeypatch):
    before = codegen_fingerprint()
    CHANGES[change](monkeypatch)
    assert codegen_fingerprint.__wrapped__() != before


def test_comments_and_formatting_do_not(monkeypatch):
    before = codegen_fingerprint()
    edit_kernels(monkeypatch, ";\n", " /* a\nb */ ; // it's \"c\n\n")
    edit_kernels(monkeypatch, '"griddepcontrol.', '"griddep"\n  "control.')
    assert codegen_fingerprint.__wrapped__() == before


def test_the_panel_is_legal_and_covers_every_kernel_file_and_family():
    plans = list(panel())
    assert [plan.fault() for plan in plans] == [None] * len(plans)
    assert {plan.multiply.family for plan in plans} == {multiply.family for multiply in MULTIPLIES}
    sources = "".join(map(source.generate, plans))
    names = [file.name for file in files("gemmsmith.tuner.codegen").joinpath("kernels").iterdir()]
    written = [name for name in names if name.endswith(".cuh") and not name.startswith("generated_")]
    assert written and [name for name in written if f"// {name}\n" not in sources] == []
