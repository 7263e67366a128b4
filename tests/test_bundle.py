"""A bundle's files: their names, their bytes, and what `load` refuses."""

import io
import json
import subprocess
import sys
import tarfile

import pytest
from c_api import kernel_of

from gemmsmith import InvalidInput, load
from gemmsmith.tuner.bundle.archive import to_archive
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.index import write_checksums
from gemmsmith.tuner.bundle.names import symbols
from gemmsmith.tuner.bundle.write import write_folder
from gemmsmith.tuner.manifest.kernel import Entry


@pytest.fixture(scope="module")
def functions():
    return {"up": [Entry(kernel_of("fused"), 64)], "down": [Entry(kernel_of("w4"), 32)]}


@pytest.fixture(scope="module")
def files(functions):
    return bundle_files(functions)


def test_the_archive_has_no_date_order_or_passing_remark(functions, files):
    aged = {
        name: [Entry(k.labelled(stale=True, notes=("old",)), max_m)]
        for name, [(k, max_m)] in reversed(functions.items())
    }
    archive = to_archive(files)
    assert to_archive(bundle_files(aged)) == archive and archive[4:8] == bytes(4)
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        assert {(each.mtime, each.uid, each.uname, each.mode) for each in opened} == {(0, 0, "", 0o644)}


def test_a_folder_and_an_archive_load_alike(functions, files, tmp_path):
    write_folder(files, tmp_path / "folder")
    (tmp_path / "bundle.tar.gz").write_bytes(to_archive(files))
    for path in tmp_path.iterdir():
        assert load(path)["up"].dispatch == [
            {"max_m": 64, "manifest": kernel_of("fused").manifest.model_dump(mode="json")}
        ]


def test_loading_imports_none_of_the_servers_libraries(files, tmp_path):
    write_folder(files, tmp_path)
    script = "import gemmsmith, sys; gemmsmith.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert {"fastapi", "httpx", "jinja2", "optuna", "sqlalchemy"}.isdisjoint(modules)


@pytest.mark.parametrize("damage", [lambda data: data[:-10], lambda data: data.replace(b"1", b"0", 1), None])
def test_damage_to_any_file_is_refused(files, tmp_path, damage):
    write_folder(files, tmp_path)
    for path, data in files.items():
        (tmp_path / path).unlink()
        if damage:
            (tmp_path / path).write_bytes(damage(data) if damage(data) != data else b"")
        with pytest.raises(InvalidInput, match=r"damaged|not a bundle"):
            load(tmp_path)
        (tmp_path / path).write_bytes(data)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_an_archive_cut_short_is_refused(files, tmp_path, kept):
    (tmp_path / "bundle.tar.gz").write_bytes(to_archive(files)[:kept])
    with pytest.raises(InvalidInput, match="damaged"):
        load(tmp_path / "bundle.tar.gz")


@pytest.mark.parametrize("which", ["bundle.json", "kernels/"])
def test_a_newer_format_is_refused_and_a_new_key_is_not(files, tmp_path, which):
    def with_keys(**keys):
        path = next(path for path in files if path.startswith(which) and path.endswith(".json"))
        changed = files | {path: json.dumps(json.loads(files[path]) | keys).encode()}
        del changed["SHA256SUMS"]
        write_folder(changed | {"SHA256SUMS": write_checksums(changed)}, tmp_path)
        return tmp_path

    assert load(with_keys(added="later")).keys() == {"up", "down"}
    with pytest.raises(InvalidInput, match=r"format 3.*upgrade"):
        load(with_keys(format=3))


def test_a_name_reaches_c_only_as_an_identifier(tmp_path):
    name = '../x"); */ #include <{{é}}>\\'
    files = bundle_files({name: [Entry(kernel_of("fused"), 1)]})
    assert b"gemmsmith__x_include_(const" in files["gemmsmith.h"]
    assert [path for path, data in files.items() if b"../x" in data or ".." in path] == ["bundle.json"]
    write_folder(files, tmp_path)
    assert list(load(tmp_path)) == [name]


@pytest.mark.parametrize(
    ("prefix", "names"),
    [
        ("net", ["a.b", "a-b"]),
        ("net", ["up", "up_workspace_bytes"]),
        ("net", ["init"]),
        ("net", ["層"]),
        ("gemmsmith", ["args"]),
        ("gemmsmith", ["status"]),
        *((prefix, ["up"]) for prefix in ("", "1st", "../x", "net\n", "string")),
    ],
)
def test_names_that_c_cannot_have_are_refused(prefix, names):
    with pytest.raises(InvalidInput, match=r"^(name|prefix): "):
        symbols(prefix, names)


def test_kernels_that_make_no_function_are_refused():
    fused, w4 = kernel_of("fused"), kernel_of("w4")
    for entries, message in (
        ([Entry(fused, 1), Entry(w4, 2)], "may differ only in m"),
        ([Entry(fused, 8), Entry(fused.labelled(id="other"), 8)], "has two for sm_90"),
        ([Entry(fused.labelled(max_m=128), 129)], "above the 128 rows"),
        ([Entry(w4, 1), Entry(w4.labelled(id="other", pack_format="quantised0"), 2)], "pack_format"),
    ):
        with pytest.raises(InvalidInput, match=message):
            bundle_files({"up": entries})


def test_writing_replaces_only_a_bundles_own_files(functions, files, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("mine")
    with pytest.raises(InvalidInput, match=r"CMakeLists\.txt is not from a bundle"):
        write_folder(files, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]

    (tmp_path / "CMakeLists.txt").rename(tmp_path / "notes.txt")
    write_folder(files, tmp_path)
    unchanged = (tmp_path / "kernels" / f"{kernel_of('fused').manifest.id}.cubin").stat()
    write_folder(other := bundle_files({"up": functions["up"]}, "net"), tmp_path)
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()} == {*other, "notes.txt"}
    assert (tmp_path / "kernels" / f"{kernel_of('fused').manifest.id}.cubin").stat().st_ino == unchanged.st_ino
