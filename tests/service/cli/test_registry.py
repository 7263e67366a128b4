"""`push` to a real registry, and `fetch --from` it or a mirror, with no gemmsmith server."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import httpx
import pytest
from c_api import EXAMPLE, build_example, build_mock_driver, run
from oci_registry import LOGIN, certificate, registry_with_password, registry_with_tokens, web_server
from support import free_port
from typer.testing import CliRunner

from gemmsmith import Client, GemmsmithError, InvalidInput, load
from gemmsmith.service.cli import app
from gemmsmith.service.client import downloads, rest
from gemmsmith.tuner.bundle.index import sha256

MANIFEST_TYPE = {"Accept": "application/vnd.oci.image.manifest.v1+json"}


def command(line):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(scope="module")
def made(server, tmp_path_factory):
    """A folder with the example's lock, and a cache that has its bundle."""
    folder = tmp_path_factory.mktemp("made")
    options = f"--server {server.url} --lock {folder}/gemmsmith.lock"
    command(f"lock {EXAMPLE}/config.json --fuse --m 16 --draft --arch sm_90 {options}")
    command(f"fetch {options} --cache-dir {folder}/cache --out {folder}/bundle.tar.gz")
    return folder


@pytest.fixture
def archive(made):
    return (made / "bundle.tar.gz").read_bytes()


@pytest.fixture(autouse=True)
def build_machine(made, tmp_path, monkeypatch):
    """Has the lock, and neither a server, a cache nor credentials."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(made / "gemmsmith.lock", tmp_path)
    monkeypatch.delenv("GEMMSMITH_SERVER", raising=False)
    for variable, folder in {"XDG_CACHE_HOME": "cache", "XDG_DATA_HOME": "data", "DOCKER_CONFIG": "docker"}.items():
        monkeypatch.setenv(variable, str(tmp_path / folder))
    monkeypatch.setattr(rest, "_PAUSES_S", (0, 0, 0))
    monkeypatch.setattr(downloads, "_RETRIES", downloads._RETRIES.new(backoff_factor=0))


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    with registry_with_password(folder := tmp_path_factory.mktemp("private")) as host:
        yield host, folder


@pytest.fixture(scope="module")
def hosted(tmp_path_factory, tls):
    with registry_with_tokens(tmp_path_factory.mktemp("hosted"), *tls) as host:
        yield host


def log_in(config):
    Path("docker").mkdir(exist_ok=True)
    Path("docker/config.json").write_text(json.dumps(config))


def push(made, url):
    return command(f"push {url} --offline --cache-dir {made}/cache").stdout.strip()


def test_cmake_builds_from_a_registry_with_the_server_off(server, private, archive, tmp_path, monkeypatch):
    host, _ = private
    log_in({"auths": {host: {"auth": LOGIN}}})
    reference = command(f"push oci://{host}/ml.team/kernels:v1 --server {server.url} --cache-dir other").stdout.strip()
    with httpx.Client(base_url=f"http://{host}/v2/ml.team/kernels", auth=("ci", "sesame")) as registry:
        assert sorted(registry.get("tags/list").json()["tags"]) == [f"bundle-{sha256(archive)}", "v1"]
        manifest = registry.get("manifests/v1", headers=MANIFEST_TYPE)
        assert reference == f"{host}/ml.team/kernels@{manifest.headers['Docker-Content-Digest']}"
        assert [layer["digest"] for layer in manifest.json()["layers"]] == [f"sha256:{sha256(archive)}"]

    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    example = build_example(tmp_path / "build", tmp_path / "gemmsmith.lock", f"-DGEMMSMITH_FROM=oci://{reference}")
    result = run(example, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and result.stderr.startswith(("GEMMSMITH_NO_DRIVER: ", "GEMMSMITH_NO_DEVICE: "))
    result = run(example, LD_LIBRARY_PATH=str(build_mock_driver(tmp_path / "libcuda.so.1").parent))
    assert (result.returncode, result.stderr) == (1, "wrong outputs at M = 1\n")  # the mock's kernels write nothing
    assert not Path("data").exists()


def test_a_registry_with_tokens_takes_a_credential_helpers_login(made, hosted, archive, tmp_path, monkeypatch):
    url = f"oci://{hosted}/kernels"
    with pytest.raises(GemmsmithError, match=f"401 .* `docker login {hosted}`"):
        push(made, url)
    with pytest.raises(GemmsmithError, match="lacks the bundle"):
        command(f"fetch --from {url}")

    (helper := Path("docker-credential-tests")).write_text('#!/bin/sh\necho \'{"Username":"ci","Secret":"sesame"}\'')
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    log_in({"credHelpers": {hosted: "tests"}})
    assert push(made, url) == push(made, f"{url}:again")

    log_in({})
    assert "Revocations were not checked" in command(f"fetch --from {url} --out got.tar.gz").stderr
    assert Path("got.tar.gz").read_bytes() == archive


def test_a_wrong_password_or_a_damaged_blob_writes_nothing(made, private, archive):
    host, folder = private
    log_in({"auths": {host: {"auth": LOGIN}}})
    push(made, url := f"oci://{host}/damaged")
    (blob,) = folder.glob(f"storage/**/blobs/sha256/*/{sha256(archive)}/data")
    blob.write_bytes(archive[::-1])
    try:
        with pytest.raises(GemmsmithError, match="does not have the lock's hash"):
            command(f"fetch --from {url}")
    finally:
        blob.write_bytes(archive)
    log_in({"auths": {host: {"auth": "Y2k6d3Jvbmc="}}})
    with pytest.raises(GemmsmithError, match="docker login"):
        command(f"fetch --from {url}")
    assert not Path("kernels").exists() and not Path("cache").exists()


def test_a_revoked_pin_is_not_pushed_and_fails_a_fetch_that_can_ask_the_server(server, hosted):
    log_in({"auths": {hosted: {"auth": LOGIN}}})
    url, online = f"oci://{hosted}/revoked", f"--server {server.url}"
    command(f"lock 8x88x48 --name bad --draft --arch sm_80 --forget {online}")
    command(f"push {url} {online} --cache-dir other")
    (pin,) = json.loads(Path("gemmsmith.lock").read_text())["functions"]["bad"]["dispatch"]
    server.http.post(f"/v1/kernels/{pin['kernel_id']}/revoke", json={"reason": "wrong"}).raise_for_status()
    for line in (f"push {url}", f"fetch --from {url}"):
        with pytest.raises(GemmsmithError, match="a pin is revoked"):
            command(f"{line} {online}")
    result = command(f"fetch --from {url} --server http://127.0.0.1:{free_port()}")
    assert "Revocations were not checked: cannot reach" in result.stderr


@pytest.mark.parametrize("place", ["{}.tar.gz", "v1/blobs/{}", "{}"])
def test_a_folder_is_a_mirror(archive, tmp_path, place):
    path = (folder := tmp_path / "größe 1") / place.format(sha256(archive))
    with pytest.raises(GemmsmithError, match="No such file"):
        command(f"fetch --from {folder.as_uri()}")
    path.parent.mkdir(parents=True)
    path.write_bytes(archive)
    for number, url in enumerate((folder.as_uri(), f"file://{folder}/", path.as_uri())):
        command(f"fetch --from '{url}' --cache-dir cache{number} --out kernels{number}")
        assert "qkv" in load(f"kernels{number}")


def test_a_web_mirror_gets_its_own_password_and_never_the_servers_token(archive, tls, monkeypatch):
    busy, logins = [503], set()

    def answer(path, headers):
        logins.add(headers["Authorization"])
        if path != f"/files/v1/blobs/{sha256(archive)}?key=hidden":
            return 403, {}, b""  # as a bucket answers for a file that is not there
        return busy.pop() if busy else 200, {"Content-Encoding": "gzip"}, archive

    monkeypatch.setenv("GEMMSMITH_TOKEN", "gms_secret")
    with web_server(answer, tls) as server:
        url = server.replace("//", "//ci:sesame@")
        with pytest.raises(GemmsmithError, match="CERTIFICATE_VERIFY_FAILED") as untrusted:
            command(f"fetch --from {url}/files?key=hidden")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tls[0]))
        with pytest.raises(GemmsmithError, match="403") as missing:
            command(f"fetch --from {url}/other?key=hidden")
        command(f"fetch --from {url}/files?key=hidden --out got.tar.gz")
    assert (Path("got.tar.gz").read_bytes(), logins) == (archive, {f"Basic {LOGIN}"})
    assert not any(secret in str(error.value) for secret in ("sesame", "hidden") for error in (untrusted, missing))


def test_a_client_checks_the_certificate_of_its_server(tmp_path, monkeypatch):
    monkeypatch.setattr(rest, "_PAUSES_S", (0,))
    with web_server(lambda *_: (200, {}, b"blob"), tls := certificate(tmp_path)) as url:
        with Client(url) as client, pytest.raises(GemmsmithError, match="CERTIFICATE_VERIFY_FAILED"):
            client.blob(sha256(b"blob"))
        monkeypatch.setenv("SSL_CERT_FILE", str(tls[0]))
        with Client(url) as client:
            assert client.blob(sha256(b"blob")) == b"blob"


def test_a_password_in_the_servers_address_is_never_printed(server):
    Path("shapes.csv").write_text("name,m,n,k\nf,8,88,40\n")
    online = f"--server {server.url.replace('//', '//ci:sesame@')}"
    for line in ("tune shapes.csv --draft", "doctor"):
        output = CliRunner().invoke(app, shlex.split(f"{line} {online}")).output
        assert server.url in output and "sesame" not in output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("push 127.0.0.1/kernels", "should be oci://"),
        ("push oci://127.0.0.1", "should be oci://"),
        ("push oci://127.0.0.1/Kernels", "lower case"),
        ("fetch --from oci://ci:sesame@127.0.0.1/kernels", "docker login"),
        ("fetch --from bundles/", "should start with"),
        ("fetch --from ''", "should start with"),
        ("fetch --from file://bundles/x", "three slashes"),
        ("fetch --from http://ci:sesame@127.0.0.1:port/", "malformed"),
        ("fetch --from http://ci:open@127.0.0.1:1/sesame@127.0.0.1/", "two ways"),
        ("fetch --server http://127.0.0.1:1/sesame@127.0.0.1/", "two ways"),
    ],
)
def test_a_url_that_cannot_be_right(line, message):
    with pytest.raises(InvalidInput, match=message) as refusal:
        command(line)
    assert "sesame" not in str(refusal.value)
