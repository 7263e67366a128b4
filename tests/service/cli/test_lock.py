"""From a config.json to a lock, a fetch and a CMake build, through a real server."""

import json
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from c_api import EXAMPLE, build
from support import free_port
from typer.testing import CliRunner

from gemmsmith import Client, GemmsmithError, InvalidInput, load
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.cli import app
from gemmsmith.service.cli.fetch import fetch
from gemmsmith.service.client import rest as client_module
from gemmsmith.service.kernels import store
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.store.tables import BestRow
from gemmsmith.tuner.manifest.format import Measurement
from gemmsmith.tuner.runtime.driver import attached_gpus
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

CONFIG = EXAMPLE / "config.json"


@pytest.fixture(autouse=True)
def project(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GEMMSMITH_SERVER", server.url)
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(client_module, "_PAUSES_S", (0, 0, 0))


def command(line):
    """Runs in this process, which saves a start-up, and raises what the command does."""
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def pins(folder, name):
    return json.loads((folder / "gemmsmith.lock").read_text())["functions"][name]["dispatch"]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def model_lock(server, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "gemmsmith.lock"
    result = command(f"lock {CONFIG} --fuse --m 16 --draft --arch sm_90 --server {server.url} --lock {path}")
    assert "drafts" in result.stderr
    return path


@pytest.fixture
def locked(model_lock, tmp_path):
    return json.loads(shutil.copy(model_lock, tmp_path / "gemmsmith.lock").read_text())


def test_a_config_becomes_a_lock_whose_bundle_cmake_fetches_by_hash(server, locked, tmp_path):
    assert list(locked["functions"]) == ["down", "gate_up", "head", "out", "qkv"]
    assert locked["functions"]["qkv"]["workload"] == {"n": 512, "k": 256, "a_dtype": "bf16", "b_dtype": "bf16"}
    assert server.url.rpartition("/")[2] not in json.dumps(locked)
    command("fetch")
    offline = "-DFETCHCONTENT_SOURCE_DIR_KERNELS="
    build(
        "cmake",
        "-S",
        EXAMPLE,
        "-B",
        "build",
        f"-DGEMMSMITH_LOCK={tmp_path}/gemmsmith.lock",
        f"{offline}{tmp_path}/kernels",
    )
    build("cmake", "build", offline, f"-DGEMMSMITH_SERVER={server.url}")
    assert contents(tmp_path / "build" / "_deps" / "kernels-src") == contents(tmp_path / "kernels")


def test_check_fails_once_the_lock_no_longer_covers_the_file(locked, tmp_path):
    check, before = f"lock {CONFIG} --check", (tmp_path / "gemmsmith.lock").read_bytes()
    command(f"{check} --fuse --m 16")
    for options in ("--fuse --m 16,32", "--fuse --m 16 --arch sm_80", "--fuse --m 16 --dtype f16"):
        with pytest.raises(GemmsmithError, match="does not cover down, gate_up, head, out, qkv"):
            command(f"{check} {options}")
    with pytest.raises(GemmsmithError, match="does not cover gate, k, q, up, v;"):
        command(f"{check} --m 16")
    assert (tmp_path / "gemmsmith.lock").read_bytes() == before


def test_a_lock_remembers_the_options_of_its_file(locked, tmp_path):
    assert locked["source"] == {"files": ["config.json"], "fields": {"m": "16"}, "fuse": True}
    before = (tmp_path / "gemmsmith.lock").read_bytes()
    assert "--m 16 --fuse" in command(f"lock {CONFIG} --check").stderr
    command(f"lock {CONFIG} --server unusable")
    assert (tmp_path / "gemmsmith.lock").read_bytes() == before
    for line in (f"{CONFIG} --forget", shutil.copy(CONFIG, tmp_path / "other.json")):
        with pytest.raises(InvalidInput, match="no number of tokens"):
            command(f"lock {line}")


def test_a_lock_names_its_file_in_any_locale(locked, tmp_path):
    as_in_the_c_locale = "größe.json".encode().decode("ascii", "surrogateescape")
    shutil.copy(CONFIG, as_in_the_c_locale)
    command(f"lock {as_in_the_c_locale} --fuse --m 16")
    assert json.loads((tmp_path / "gemmsmith.lock").read_bytes())["source"]["files"] == ["größe.json"]


def test_an_older_lock_learns_its_options_and_keeps_its_pins(locked, tmp_path):
    (tmp_path / "gemmsmith.lock").write_text(json.dumps({key: locked[key] for key in locked.keys() - {"source"}}))
    command(f"lock {CONFIG} --fuse --m 16 --server unusable")
    assert json.loads((tmp_path / "gemmsmith.lock").read_text()) == locked


def read_lock():
    return json.loads(Path("gemmsmith.lock").read_text())


def workloads():
    return {name: function["workload"] for name, function in read_lock()["functions"].items()}


def write_csv(file, *rows):
    Path(file).write_text("\n".join(["name,m,n,k", *rows]))


F16 = {"n": 24, "k": 32}
BF16 = F16 | {"a_dtype": "bf16", "b_dtype": "bf16"}
DRAFT = "--draft --arch sm_80"


def test_a_file_keeps_its_options_as_other_files_come_and_go():
    for name in "ab":
        write_csv(f"{name}.csv", f"{name},8,24,32")
    command(f"lock a.csv --dtype bf16 {DRAFT}")
    alone = read_lock()
    for options in (DRAFT, "--check", f"--update {DRAFT}"):
        command(f"lock b.csv a.csv {options}")
        assert workloads() == {"a": BF16, "b": F16}

    command(f"lock a.csv b.csv --dtype bf16 {DRAFT}")
    assert workloads() == {"a": BF16, "b": BF16}
    command("lock a.csv")
    assert read_lock() == alone


@pytest.mark.parametrize("line", ["renamed.csv", "a.csv --m 8", "a.csv --m 8 --update", "8x24x32 --name a"])
def test_a_forgotten_option_does_not_change_a_function(line):
    for file in ("a.csv", "renamed.csv"):
        write_csv(file, "a,8,24,32")
    command(f"lock a.csv --dtype bf16 {DRAFT}")
    with pytest.raises(InvalidInput, match=r"--dtype: .* a would change; give it again, or add --forget"):
        command(f"lock {line} {DRAFT}")
    assert workloads() == {"a": BF16}
    assert "other workloads" in command(f"lock {line} {DRAFT} --forget").stderr
    assert workloads() == {"a": F16}


EDITS = {  # of the lock's text, and the row of the CSV that goes with it
    "n": ('"n": 40', '"n": 48', "edited,16,48,32"),
    "m": ('"m": 16', '"m": 32', "edited,32,40,32"),
    "name": ('"edited"', '"other"', "other,16,40,32"),
    "draft": (', "draft": true', "", "edited,16,40,32"),
}


@pytest.mark.parametrize("checksum", ["checksum", "from an earlier release"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_lock_that_was_edited_with_its_file_is_refused_until_it_is_mended(edit, checksum):
    old, new, row = EDITS[edit]
    write_csv("a.csv", "kept,8,24,32", row)
    command(f"lock a.csv {DRAFT} --lock right.lock")
    write_csv("a.csv", "kept,8,24,32", "edited,16,40,32")
    command(f"lock a.csv {DRAFT}")
    text = json.dumps({key: value for key, value in read_lock().items() if key != "checksum" or key == checksum})
    Path("gemmsmith.lock").write_text(text.replace(old, new))
    write_csv("a.csv", "kept,8,24,32", row)

    with pytest.raises(GemmsmithError, match="was edited"):
        command("lock a.csv --check" + " --server unusable" * (checksum == "checksum"))
    for line in ("fetch", "fetch --offline"):
        with pytest.raises(InvalidInput, match="not those of its bundle"):
            command(line)
    assert not Path("kernels").exists()
    command("lock a.csv --draft")
    assert Path("gemmsmith.lock").read_bytes() == Path("right.lock").read_bytes()


def test_an_earlier_releases_lock_needs_no_server_and_gains_no_checksum_unchecked(monkeypatch):
    write_csv("a.csv", "a,8,24,32")
    command(f"lock a.csv {DRAFT}")
    earlier = {key: value for key, value in read_lock().items() if key != "checksum"}
    Path("gemmsmith.lock").write_text(json.dumps(earlier))
    command(f"lock a.csv --check --server http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("GEMMSMITH_SERVER")
    command("lock a.csv --dtype f16")
    assert read_lock() == earlier | {"source": {"files": ["a.csv"], "fields": {"dtype": "f16"}}}


def store_a_verified_kernel(server, fields):
    """As a search on a GPU would. The figures are a stand-in's."""
    kernel = draft(Workload.parse(fields), ARCHS["sm_80"], ["wmma*"])
    measurement = Measurement(baseline="cuBLASLt", checks=(), driver="stand-in", trials=1, tuning_seconds=0)
    place = {"workload_id": kernel.manifest.workload.id, "arch": "sm_80", "gpu": "Stand-in A100"}
    with Database(Settings.of(server.data_dir)).transaction() as session:
        store.save(session, kernel.labelled(gpu=place["gpu"], time_us=1.0, measurement=measurement))
        session.add(BestRow(**place, kernel_id=kernel.manifest.id, open_search=True))
    return kernel.manifest.id


def test_a_pin_moves_only_with_update(server, tmp_path):
    lock = "lock {}x72x40 --name moved --draft"
    command(lock.format("8,64") + " --arch sm_80")
    command("fetch --out first")
    before, pinned = (tmp_path / "gemmsmith.lock").read_bytes(), pins(tmp_path, "moved")
    better = store_a_verified_kernel(server, {"m": 8, "n": 72, "k": 40})

    command(lock.format("8,64"))
    command("fetch --out second --cache-dir empty")
    assert (tmp_path / "gemmsmith.lock").read_bytes() == before
    assert contents(tmp_path / "first") == contents(tmp_path / "second")

    (tmp_path / "gemmsmith.lock").write_bytes(before.replace(b'"max_m": 2147483647', b'"max_m": 99'))
    command(lock.format("8,64"))
    assert (tmp_path / "gemmsmith.lock").read_bytes() == before

    command(lock.format("8,64,256"))
    low, middle, high = pins(tmp_path, "moved")
    assert (low, middle, high["m"], high["arch"]) == (pinned[0], pinned[1] | {"max_m": 64}, 256, "sm_80")

    command(lock.format("8") + " --update")
    assert pins(tmp_path, "moved") == [{"arch": "sm_80", "max_m": 2**31 - 1, "kernel_id": better, "m": 8}]
    command("fetch --out first")
    assert sorted(path.stem for path in (tmp_path / "first" / "kernels").iterdir()) == [better] * 3


def test_a_revoked_pin_fails_unless_allowed(server, tmp_path):
    command("lock 8x72x48 --name bad --draft --arch sm_80")
    command("fetch --out warm")
    kernel_id = pins(tmp_path, "bad")[0]["kernel_id"]
    server.http.post(f"/v1/kernels/{kernel_id}/revoke", json={"reason": "wrong at M = 3"}).raise_for_status()
    with pytest.raises(GemmsmithError, match="--allow-revoked"):
        command("fetch")
    assert not (tmp_path / "kernels").exists()
    assert "wrong at M = 3" in command("fetch --allow-revoked").stderr
    assert contents(tmp_path / "kernels") == contents(tmp_path / "warm")
    refused = server.http.post("/v1/bundles", json={"kernels": [{"name": "bad", "id": kernel_id}]})
    assert refused.status_code == 409 and "wrong at M = 3" in refused.text


def test_a_job_that_nobody_takes_times_out_and_writes_no_lock(server, tmp_path):
    with pytest.raises(GemmsmithError, match="late is still queued"):
        command("lock 8x72x56 --name late --arch sm_75 --timeout 0")
    assert not (tmp_path / "gemmsmith.lock").exists()
    with Client(server.url) as client:
        job = client.submit({"m": 8, "n": 72, "k": 56}, arch="sm_75")
        assert job.name == "late" and client.cancel(job.id).state == "cancelled"


@pytest.mark.skipif(bool(attached_gpus()), reason="is about a machine with no GPU")
@pytest.mark.parametrize("line", ["lock 8x8x8", "tune 8x8x8 --out kernels"])
def test_drafts_are_bundled_only_on_request(monkeypatch, line):
    monkeypatch.delenv("GEMMSMITH_SERVER")
    with pytest.raises(InvalidInput, match="--draft"):
        command(line)


def test_offline_uses_the_cache_and_checks_it(locked, tmp_path):
    with pytest.raises(GemmsmithError, match="without --offline"):
        command("fetch --offline")
    command("fetch --out online.tar.gz")
    command("fetch --offline --server unusable")
    assert load("kernels").keys() == load("online.tar.gz").keys() == locked["functions"].keys()

    (cached,) = (tmp_path / "cache").iterdir()
    cached.write_bytes(cached.read_bytes()[:-1])
    with pytest.raises(GemmsmithError, match="no whole copy"):
        command("fetch --offline")
    command("fetch")
    assert cached.read_bytes() == (tmp_path / "online.tar.gz").read_bytes()


def test_sixteen_fetches_into_one_folder(server, locked, tmp_path):
    command("fetch --out alone --cache-dir other")
    whole = contents(tmp_path / "alone")
    options = dict.fromkeys(("token", "data_dir", "database_url", "origin", "offline", "allow_revoked"))
    options |= {"server": server.url, "path": tmp_path / "gemmsmith.lock"}
    with ThreadPoolExecutor(16) as pool:
        fetches = [pool.submit(fetch, cache_dir=tmp_path / "cache", **options) for _ in range(16)]
        while not all(future.done() for future in fetches):
            for path, data in whole.items():
                assert not (tmp_path / "kernels" / path).exists() or (tmp_path / "kernels" / path).read_bytes() == data
    assert [future.result() for future in fetches] == [None] * 16
    assert contents(tmp_path / "kernels") == whole


@contextmanager
def unreliable(server, faults):
    """A proxy that spoils its first answers."""
    faults = list(faults)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body, fault = server.http.get(self.path).content, faults.pop(0) if faults else None
            self.send_response(503 if fault == "busy" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write({"cut": body[:1000], "garbled": body[::-1]}.get(fault, body))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


@pytest.mark.parametrize(("fault", "message"), [("cut", "cannot reach"), ("garbled", "hash"), ("busy", "503")])
def test_a_spoilt_download_is_retried_and_never_written(server, locked, tmp_path, fault, message):
    with unreliable(server, [fault] * 7) as url:
        with pytest.raises(GemmsmithError, match=message):
            command(f"fetch --server {url}")
        assert list(contents(tmp_path)) == ["gemmsmith.lock"]
        command(f"fetch --server {url}")
    assert load("kernels").keys() == locked["functions"].keys()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace('"format": 2', '"format": 3'), "format 3.*upgrade"),
        (lambda text: text.replace("\n", "\n<<<<<<< HEAD\n", 1), "merge conflict"),
        (lambda text: text[:100], "not a valid lock file"),
        (lambda text: text.replace('"sha256": "', '"sha256": "../'), "sha256"),
        (lambda text: text.replace('"max_m": 2147483647', '"max_m": 16'), "not those of its bundle"),
    ],
)
def test_a_spoilt_lock_is_refused(locked, tmp_path, edit, message):
    (tmp_path / "gemmsmith.lock").write_text(edit((tmp_path / "gemmsmith.lock").read_text()))
    with pytest.raises(InvalidInput, match=message):
        command("fetch")


def test_a_lock_that_windows_saved_is_the_same_lock(locked, tmp_path):
    (tmp_path / "gemmsmith.lock").write_text(json.dumps(locked, indent=4), encoding="utf-8-sig", newline="\r\n")
    assert json.loads(command("fetch --json").stdout)["sha256"] == locked["sha256"]
    command(f"lock {CONFIG} --check")


def test_tune_writes_the_bundle_that_the_route_makes_for_several_architectures(server, tmp_path):
    command("tune 8x72x64 --name 'layers.0 up' --draft --arch sm_80 --arch 8.6 --prefix net --out net")
    workloads, request = (
        [{"name": "layers.0 up", "m": 8, "n": 72, "k": 64}],
        {"arch": ["sm_86", "sm_80"], "prefix": "net"},
    )
    with Client(server.url) as client:
        with pytest.raises(GemmsmithError, match=r"layers\.0 up at m = 8: .*draft"):
            client.bundle(workloads=workloads, **request)
        bundle = client.bundle(workloads=workloads, **request, allow_draft=True)
        kernels = [{"name": "layers.0 up", "id": line.kernel_id} for line in bundle.functions["layers.0 up"]]
        assert client.bundle(kernels=kernels[::-1], prefix="net") == bundle
    assert [line.arch for line in bundle.functions["layers.0 up"]] == ["sm_80", "sm_86"]
    (tmp_path / "untarred").mkdir()
    subprocess.run(["tar", "-xzC", "untarred"], input=server.http.get(bundle.url).content, check=True)
    assert contents(tmp_path / "untarred") == contents(tmp_path / "net")
    assert "net_layers_0_up(const gemmsmith_args" in (tmp_path / "net" / "net.h").read_text()
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd="net", check=True)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({}, 422, "either kernels or workloads"),
        ({"kernels": [{"name": "x", "id": "absent"}]}, 404, "absent"),
        ({"kernels": [{"name": "x", "id": "absent"}], "arch": ["sm_90"]}, 422, "arch"),
        ({"workloads": [{"m": 1, "n": 1, "k": 1, "colour": "red"}]}, 422, "colour"),
        ({"workloads": [{"m": "1..1000000", "n": 1, "k": 1}] * 100}, 422, "limit of 2000"),
    ],
)
def test_a_bad_request_for_a_bundle(server, body, status, message):
    response = server.http.post("/v1/bundles", json=body)
    assert response.status_code == status and message in response.json()["detail"]


@pytest.mark.parametrize("url", ["localhost:8000", "", "http://", "http://localhost:port", "ftp://localhost"])
def test_a_server_must_be_a_url(url):
    with pytest.raises(InvalidInput, match="should be a URL"):
        Client(url)
