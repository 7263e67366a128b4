"""The dashboard in Chromium, against a real server and a worker with a stand-in for its GPU."""

import csv
import hashlib
import json
import re
import shutil
import sys

import pytest
import stand_in
from fleet import Host
from playwright.sync_api import expect, sync_playwright
from support import eventually, running_server

from gemmsmith.service.store import tokens
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.settings import Settings

PATIENCE_MS = 60_000
NAME = "=<img src=x onerror=alert(1)> 'q\"kv'"

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need `chromium` on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with running_server(folder, "--no-workers") as server:
        command = [sys.executable, stand_in.__file__, "Stand-in H100", "0", json.dumps({"seconds_a_trial": 0.7})]
        worker = Host(command, folder, GEMMSMITH_DATABASE_URL=Settings.of(folder).database_url)
        try:
            eventually(lambda: server.http.get("/v1/workers").json()["items"], 120)
            yield server
        finally:
            worker.kill()


@pytest.fixture
def visit(browser):
    """Opens a server's pages. The test fails on any error in the console, any dialog, and any request elsewhere."""
    faults, context = [], browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_MS)

    def open_page(server, path, refusals=0):
        """Chromium logs each page that comes with a 4xx, so a test says how many it asks for."""
        page, allowed = context.new_page(), ["status of 422"] * refusals

        def logged(message):
            if message.type in ("error", "warning") and not (allowed and allowed.pop() in message.text):
                faults.append(message.text)

        page.on("console", logged)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda request: request.url.startswith(f"{server.url}/") or faults.append(request.url))
        page.goto(server.url + path)
        return page

    yield open_page
    context.close()
    assert faults == []


def fill(page, **fields):
    for name, value in fields.items():
        page.get_by_label(name, exact=True).fill(str(value))


def download(page, link):
    with page.expect_download() as started:
        page.get_by_role("link", name=link).click()
    return started.value.path()


def test_a_job_is_submitted_and_watched_and_its_kernel_downloaded(site, visit):
    page = visit(site, "/", refusals=1)
    expect(page.locator("#activity")).to_contain_text("Stand-in H100")
    page.get_by_role("link", name="Submit").click()
    fill(page, m=64, n="wide", k=256, name=NAME, trials=4)
    page.keyboard.press("Enter")
    expect(page.locator("#n")).to_have_accessible_description(re.compile("valid integer"))
    expect(page.locator("#n")).to_be_focused()
    fill(page, n=128)
    expect(page.locator("#applicable")).to_contain_text("mma_m16n8k16_f16_f16_f32")
    expect(page).to_have_url(re.compile(r"/submit\?m=64&n=128&k=256"))
    page.keyboard.press("Enter")

    expect(page.locator("h1")).to_have_text(f"{NAME} running")
    page.get_by_role("link", name="Outcome").focus()
    expect(page.locator("h1")).to_have_text(f"{NAME} succeeded")
    expect(page.get_by_role("link", name="Outcome")).to_be_focused()
    expect(page.locator("#job")).not_to_have_attribute("hx-trigger", re.compile(""))
    expect(page.locator(".chart canvas")).to_be_visible()
    expect(page.locator(".chart figcaption")).to_contain_text(re.compile("best so far.*cuBLASLt"))
    page.keyboard.press("Enter")
    expect(page.locator("[aria-sort=ascending]")).to_have_text("Outcome")

    page.get_by_role("link", name="Open the kernel").click()
    manifest = json.loads(download(page, "Manifest").read_text())
    assert hashlib.sha256(download(page, "Download the cubin").read_bytes()).hexdigest() == manifest["sha256"]
    page.get_by_role("button", name="Copy the snippet: Python").click()
    assert repr(NAME) in page.evaluate("navigator.clipboard.readText()")

    page.get_by_role("link", name="at other values of M").click()
    expect(page.locator(".chart canvas")).to_have_count(2)
    with download(page, "Export as CSV").open(newline="") as file:
        assert [(row["name"], row["id"]) for row in csv.DictReader(file)] == [(f"'{NAME}", manifest["id"])]


def test_a_file_is_previewed_and_queued_and_a_job_cancelled(site, visit):
    page = visit(site, "/submit/file")
    content = b"name,m,n,k\nup,16,512,64\nup,32,512,64\nbroken,16,0,64\ndown,16,64,512\n"
    page.get_by_label("File", exact=True).set_input_files({"name": "w.csv", "mimeType": "text/csv", "buffer": content})
    expect(page.locator("#preview")).to_contain_text(re.compile(r"1 row left out\s+Line 4 .*3 workloads in 2", re.S))
    assert site.http.get("/v1/jobs", params={"state": "queued"}).json()["items"] == []
    fill(page, trials=0)
    page.get_by_role("button", name="Tune them all").click()
    expect(page.locator("#trials[aria-invalid=true] + [role=alert]")).to_contain_text("trials: should be greater")
    fill(page, trials=1)
    page.get_by_label("arch").select_option("sm_80")
    page.get_by_role("button", name="Tune them all").click()

    page.get_by_role("link", name="down", exact=True).click()
    expect(page.locator("#job")).to_contain_text("waits for a worker with a GPU of sm_80")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("h1")).to_have_text("down cancelled")
    queued = site.http.get("/v1/jobs", params={"state": "queued"}).json()["items"]
    assert [(job["name"], job["workload"]["m"]) for job in queued] == [("up", [16, 32])]
    page.get_by_role("button", name="Retune").click()
    expect(page.locator("h1")).to_have_text("down queued")


def test_every_page_fits_a_narrow_dark_window(site, visit):
    job = site.finished_job({"m": "8,64", "n": 64, "k": 64, "name": "long_" * 40}, budget={"trials": 2})
    kernel = f"/kernels/{job['dispatch'][0]['kernel_id']}"
    page = visit(site, "/")
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme="dark")
    paths = ["/", "/submit?m=1&n=8&k=8", "/submit/file", "/jobs", f"/jobs/{job['id']}", "/kernels", kernel, "/docs"]
    for path in [*paths, f"{kernel}/source", "/intrinsics", "/intrinsics/mma_m16n8k16_f16_f16_f32"]:
        assert page.goto(site.url + path).ok
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    page.locator("[data-thread='5']").first.hover()
    expect(page.locator(".held")).to_have_count(8 + 4 + 4)


def test_signing_in_and_out(tmp_path, visit):
    with running_server(tmp_path, "--no-workers") as server:
        database = Database(Settings.of(tmp_path))
        with database.transaction() as session:
            secret, spare = (tokens.create(session, name, "tune") for name in ("laptop", "spare"))
        page = visit(server, "/jobs?state=failed", refusals=1)
        fill(page, Token="gms_wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#token")).to_have_accessible_description(re.compile("not valid"))
        fill(page, Token=secret)
        page.keyboard.press("Enter")
        expect(page).to_have_url(f"{server.url}/jobs?state=failed")
        assert page.evaluate("document.cookie") == ""

        with database.transaction() as session:
            tokens.revoke(session, "laptop")
        expect(page.locator("h1")).to_have_text("Sign in")  # the page's own refresh finds out
        fill(page, Token=spare)
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
        assert page.context.cookies() == []
