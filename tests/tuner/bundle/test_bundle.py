"""A bundle's files: their names, their bytes, and what `load` refuses."""

import errno
import gzip
import io
import json
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest
from c_api import kernel_of

from gemmsmith import GemmsmithError, InvalidInput, load
from gemmsmith.tuner.bundle.archive import to_archive
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.index import write_checksums
from gemmsmith.tuner.bundle.names import symbols
from gemmsmith.tuner.bundle.verify import read_bundle
from gemmsmith.tuner.bundle.write import write_bundle, write_folder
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
        assert {(member.mtime, member.uid, member.uname, member.mode) for member in opened} == {(0, 0, "", 0o644)}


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
        *((prefix, ["up"]) for prefix in ("", "1st", "../x", "net\n", "string", "errno", "all", "debug", "dl")),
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


def resummed(files):
    rest = {path: data for path, data in files.items() if path != "SHA256SUMS"}
    return rest | {"SHA256SUMS": write_checksums(rest)}


def held(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("suffix", [".cubin", ".cu"])
def test_a_file_that_was_damaged_before_it_was_summed_is_never_written(files, tmp_path, suffix):
    path = next(path for path in files if path.endswith(suffix))
    with pytest.raises(InvalidInput, match="is not the one in its manifest"):
        write_bundle(to_archive(resummed(files | {path: files[path] + b"\xff"})), tmp_path)
    assert held(tmp_path) == {}


@pytest.mark.parametrize(
    ("which", "text"),
    [
        ("bundle.json", '{"prefix": "p", "functions": {"up": []}}'),
        ("bundle.json", "[" * 100_000),
        ("kernels/", "[" * 100_000),
        ("kernels/", '{"workload": 1}'),
        ("kernels/", "[]"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_bundle_is_called_damaged(files, tmp_path, which, text):
    path = next(path for path in files if path.startswith(which) and path.endswith(".json"))
    (tmp_path / "b.tgz").write_bytes(to_archive(resummed(files | {path: text.encode()})))
    with pytest.raises(InvalidInput, match=r"damaged.*malformed"):
        load(tmp_path / "b.tgz")


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_an_archive_that_expands_past_the_limit_is_refused_unread(tmp_path, kind):
    member = tarfile.TarInfo("bundle.json")
    member.type, member.size = kind, 3 << 30
    (tmp_path / "b.tgz").write_bytes(gzip.compress(member.tobuf(tarfile.GNU_FORMAT) + bytes(4096)))
    with pytest.raises(InvalidInput, match="limit of 2 GiB"):
        load(tmp_path / "b.tgz")


def test_different_bundles_written_at_once_leave_one_whole_and_readers_see_no_mixture(functions, files, tmp_path):
    bundles = [files, bundle_files({"up": functions["up"]}), bundle_files({"down": functions["down"]}, "net")]
    write_folder(files, tmp_path)
    with ThreadPoolExecutor(16) as pool:
        for _ in range(5):
            writes = [pool.submit(write_folder, bundles[index % 3], tmp_path) for index in range(16)]
            assert read_bundle(tmp_path) in bundles
            assert [write.result() for write in writes] == [None] * 16
            assert held(tmp_path) in bundles


@pytest.mark.parametrize("step", ["write_bytes", "replace"])
def test_a_write_that_fails_anywhere_leaves_a_folder_that_the_next_one_takes(functions, files, tmp_path, step):
    other, real = bundle_files({"up": functions["up"]}), getattr(Path, step)
    for allowed in range(len(files)):
        calls = count()

        def failing(*arguments, calls=calls, allowed=allowed):
            if next(calls) >= allowed:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        with patch.object(Path, step, failing), pytest.raises(GemmsmithError, match="No space left"):
            write_folder(files, folder := tmp_path / str(allowed))
        write_folder(other, folder)
        assert held(folder) == other


def test_writing_a_bundle_again_mends_any_of_its_files(files, tmp_path):
    for path in files:
        write_folder(files, tmp_path)
        (tmp_path / path).write_bytes(b"")
    write_folder(files, tmp_path)
    assert held(tmp_path) == files
