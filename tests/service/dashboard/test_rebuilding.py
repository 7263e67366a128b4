"""From a revocation on a kernel's page to the bytes of a program that is built again."""

import re
import subprocess
from pathlib import Path

from browser import command, open_jobs
from dashboard_store import OWN, add_model, snippets
from in_process import on_sqlite

from gemmsmith.service.server.app import create_app

PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(app C)
add_executable(app app.c)
add_executable(locked locked.c)
add_subdirectory(kernels)
target_link_libraries(locked PRIVATE gemmsmith)
"""
PROGRAM = '#include "%s"\nint main(void) { return %s(0); }\n'


@on_sqlite
def test_a_build_that_fetches_again_has_the_new_cubin_and_not_the_revoked_one(api, site, tmp_path, monkeypatch):
    """One program takes the bundle as the model's page shows, and the other through its lock file."""
    monkeypatch.chdir(tmp_path)
    site.app, model = create_app(api.database), add_model(api, {"up": (1, {})})

    def tuned_and_built():
        kernel_id = api.run(open_jobs(api)[0]["id"])["kernel_id"]
        curl, cmake, *_ = snippets(api.http.get(site.url + model))
        if not Path("CMakeLists.txt").exists():
            Path("CMakeLists.txt").write_text(PROJECT + cmake)
            Path("app.c").write_text(PROGRAM % re.search(r"(\S+) declares (\w+)", cmake).groups())
            Path("locked.c").write_text(PROGRAM % ("gemmsmith.h", "gemmsmith_up"))
        Path("gemmsmith.lock").write_bytes(api.http.get(f"{model}/gemmsmith.lock").content)
        command("fetch", "--server", site.url, "--out", "kernels", "--cache-dir", "cache")
        subprocess.run(["bash", "-ec", f"{curl}\n[ -d build ] || cmake -B build\ncmake --build build"], check=True)
        return kernel_id, api.http.get(f"/kernels/{kernel_id}/download.cubin").content

    def programs_with(cubin):
        return [name for name in ("app", "locked") if cubin in Path("build", name).read_bytes()]

    kernel_id, revoked = tuned_and_built()
    assert programs_with(revoked) == ["app", "locked"]
    assert api.http.post(f"/kernels/{kernel_id}/revoke", data={"reason": "wrong"}, headers=OWN).status_code == 303
    assert api.http.post(f"{model}/tune", headers=OWN).status_code == 303
    _, new = tuned_and_built()
    assert (programs_with(new), programs_with(revoked)) == (["app", "locked"], [])
