"""Each release's bundle opens, and its C caller builds and runs with either header and either launcher."""

import json
from itertools import permutations, product

import pytest
from c_api import STRICT, build, build_mock_driver, run
from mock_gpu import invented
from releases import HERE, cut_to

import gemmsmith
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.write import write_folder
from gemmsmith.tuner.manifest.format import Formula, Manifest
from gemmsmith.tuner.manifest.kernel import Entry, Kernel
from gemmsmith.tuner.workload.arguments import arrays_of
from gemmsmith.tuner.workload.fields import Workload


@pytest.fixture(scope="module")
def old(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    build("tar", "-xf", release.bundle, "-C", folder)
    build("cc", *STRICT, "-c", folder / "released.c", "-o", folder / "launcher.o")
    return folder


@pytest.fixture(scope="module")
def run_on_mock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    build_mock_driver(folder / "libcuda.so.1")

    def link_and_run(compiler, *arguments):
        build(*compiler, *arguments, "-ldl", "-lpthread", "-o", folder / "program")
        result = run(folder / "program", LD_LIBRARY_PATH=str(folder))
        assert result.returncode == 0, result.stdout + result.stderr

    return link_and_run


def bundled_today(old, prefix, folder, **further):
    """The same kernels, with today's header and launcher."""

    def entry(line):
        manifest = Manifest.model_validate(line["manifest"])
        return Entry(Kernel(manifest, (old / f"kernels/{manifest.id}.cubin").read_bytes(), ""), line["max_m"])

    functions = {name: list(map(entry, function.dispatch)) for name, function in gemmsmith.load(old).items()}
    write_folder(bundle_files(functions | further, prefix), folder)
    build("cc", *STRICT, "-c", folder / f"{prefix}.c", "-o", folder / "launcher.o")
    return folder


def test_the_bundle_opens_whole(release, old):
    functions = gemmsmith.load(release.bundle)
    index = json.loads((old / "bundle.json").read_text())
    assert (index["format"], list(functions)) == (release.format, list(index["functions"]))
    for name, lines in index["functions"].items():
        spans = index.get("spans", {}).get(name, [])
        assert cut_to(functions[name].spans, spans) == spans
        for line, opened in zip(lines, functions[name].dispatch, strict=True):
            stored = json.loads((old / f"kernels/{line['kernel_id']}.json").read_text())
            assert opened["max_m"] == line["max_m"]
            assert cut_to(opened["manifest"], stored) == stored


def test_the_c_caller_runs_with_either_header_and_either_launcher(release, old, run_on_mock, tmp_path):
    for header, launcher in product([old, bundled_today(old, "released", tmp_path)], repeat=2):
        run_on_mock(["cc", *STRICT], "-I", header, release.folder / "caller.c", launcher / "launcher.o")


def test_old_and_new_bundles_share_a_program_in_either_order(old, run_on_mock, tmp_path):
    written = Workload.parse({"m": 16, "n": 64, "k": 64, "epilogue": "d[m, n] = acc + gain * residual[m, n]"})
    alignment, buffers = dict.fromkeys(arrays_of(written), 16), list(arrays_of(written))
    kernel = invented(0, buffers=buffers, workload=written, alignment=alignment, workspace_bytes=Formula())
    new = bundled_today(old, "today", tmp_path, written=[Entry(kernel, 16)])
    compilers = [["cc", *STRICT, "-O2"], ["c++", "-std=c++11", *STRICT[1:]]]
    for compiler, (first, second) in product(compilers, permutations([old / "released.h", new / "today.h"])):
        launchers = [old / "launcher.o", new / "launcher.o"]
        headers = ["-include", first, "-include", second, *["-DTODAY_FIRST"] * (first.name == "today.h")]
        run_on_mock(compiler, *headers, HERE / "two_bundles.c", *launchers)
