"""The CMake recipe as the manual prints it, and the example's, from a server that wants a token and from a folder."""

import json
import re
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from c_api import EXAMPLE, kernel_of, run

from gemmsmith.tuner.bundle.archive import to_archive
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.index import sha256
from gemmsmith.tuner.manifest.kernel import Entry


@pytest.fixture(scope="module")
def archive():
    return to_archive(bundle_files({"up": [Entry(kernel_of("fused"), 64)]}))


@pytest.fixture
def folder(archive, tmp_path):
    (tmp_path / "mirror/v1/blobs").mkdir(parents=True)
    (tmp_path / "mirror/v1/blobs" / sha256(archive)).write_bytes(archive)
    return (tmp_path / "mirror").as_uri()


@pytest.fixture
def guarded(archive):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            known = self.headers["Authorization"] == "Bearer gms_secret" and " /v1/blobs/" in self.requestline
            self.send_response(200 if known else 401)
            self.end_headers()
            self.wfile.write(archive * known)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def configure(project, build, *options):
    result = run("cmake", "-S", project, "-B", build, *options, GEMMSMITH_TOKEN="gms_secret")
    assert result.returncode == 0, result.stderr
    assert (build / "_deps/kernels-src/gemmsmith.h").exists()
    (downloaded,) = build.glob("*.tar.gz")
    downloaded.unlink()  # so that the next source is asked too, in a build that has already found its compiler


def test_the_manuals_cmake_recipe_gets_the_bundle(archive, folder, guarded, tmp_path):
    manual = (EXAMPLE.parents[1] / "docs/bundles.md").read_text()
    first, rest = re.search(r"```cmake\n(.*?)```", manual, re.DOTALL)[1].split("\n", 1)
    (tmp_path / "app.c").touch()
    (tmp_path / "CMakeLists.txt").write_text(f"{first}\nproject(app C)\nadd_library(app app.c)\n{rest}")
    for server in (folder, guarded):
        configure(tmp_path, tmp_path / "build", f"-Dserver={server}", f"-Dsha256={sha256(archive)}")


def test_the_example_gets_its_bundle_from_a_folder_or_with_a_token(archive, folder, guarded, tmp_path):
    (lock := tmp_path / "gemmsmith.lock").write_text(json.dumps({"sha256": sha256(archive)}))
    for server in (folder, f"{guarded}/"):
        configure(EXAMPLE, tmp_path / "build", f"-DGEMMSMITH_SERVER={server}", f"-DGEMMSMITH_LOCK={lock}")
