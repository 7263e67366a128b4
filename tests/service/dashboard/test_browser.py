"""Jobs, functions, kernels and signing in, in a browser."""

import csv
import hashlib
import json
import re
import shlex
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import pytest
from browser import PATIENCE_MS, command, download, fill, follow, open_jobs, press, refresh, says, secret, sign_in
from dashboard_store import add_job, add_model, compiled, function_page, put
from in_process import H100, H200, SMALL, on_sqlite, serving
from playwright.sync_api import expect
from support import eventually

import gemmsmith
from gemmsmith.service.http.access import Policy
from gemmsmith.service.jobs import finals
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.server.app import create_app
from gemmsmith.service.store import registry, tokens
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.store.tables import JobRow, KernelRow, WorkerRow
from gemmsmith.service.workers import membership
from gemmsmith.tuner.measure.trial import Trial

pytestmark = on_sqlite

NAME = "=<img src=x onerror=alert(1)> 'q\"kv'"


def served_by_hand(api, *arguments):
    """Runs a command, and each job that it submits."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(command, *arguments)
        eventually(lambda: [api.run(job["id"]) for job in open_jobs(api)] == [] and running.done())
        return running.result()


@pytest.fixture
def worker(api, monkeypatch):
    """Runs a job, which stands still after its first trial until the block ends."""
    monkeypatch.setattr(registry, "SILENT_FOR", timedelta(hours=1))  # it sends no heartbeats
    api.register()
    tuner, begun, resumed = api.tuners.of(), threading.Event(), threading.Event()

    def pausing(tasks):
        def on_trials(trials):
            for trial in trials:
                tasks[0].on_trials([trial])
                begun.set()
                resumed.wait()

        return type(tuner).search(tuner, [replace(tasks[0], on_trials=on_trials), *tasks[1:]])

    @contextmanager
    def tuning(job_id):
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(api.run, job_id)
            try:
                assert begun.wait(PATIENCE_MS / 1000)
                yield
            finally:
                resumed.set()
            assert running.result()["state"] == "succeeded"

    monkeypatch.setattr(tuner, "search", pausing)
    return tuning


def test_a_job_is_submitted_and_watched_on_its_gpu_and_its_kernel_downloaded(api, worker, visit):
    page = visit("/", 422)
    says(page, "#activity", f"{H100} sm_90 · \\S+ idle")
    follow(page, "Submit")
    fill(page, m=64, n="wide", k=256, name=NAME, trials=2)
    page.keyboard.press("Enter")
    expect(page.locator("#n")).to_have_accessible_description(re.compile("valid integer"))
    expect(page.locator("#n")).to_be_focused()
    fill(page, n=128)
    says(page, "#applicable", "mma_m16n8k16_f16_f16_f32")
    expect(page).to_have_url(re.compile(r"/submit\?m=64&n=128&k=256"))
    page.keyboard.press("Enter")

    expect(page.locator("h1")).to_have_text(f"{NAME} queued")
    with worker(open_jobs(api)[0]["id"]):
        says(visit("/"), "#activity > :first-child", f"{H100}.*{re.escape('<img')}.* 1 of 2 trials")
        follow(page, NAME)
        expect(page.locator("h1")).to_have_text(f"{NAME} running")
        page.get_by_role("link", name="Outcome").focus()
    expect(refresh(page).locator("h1")).to_have_text(f"{NAME} succeeded")
    expect(page.get_by_role("link", name="Outcome")).to_be_focused()
    expect(page.locator("#job")).not_to_have_attribute("hx-trigger", re.compile(""))
    expect(page.locator(".chart canvas")).to_be_visible()
    says(page, ".chart figcaption", "best so far.*cuBLASLt")
    says(page, "#finals tbody tr:first-child", "★ first")
    page.keyboard.press("Enter")
    expect(page.locator("[aria-sort=ascending]")).to_have_text("Outcome")

    follow(page, "Open the kernel")
    manifest = json.loads(download(page, "Manifest").read_text())
    assert hashlib.sha256(download(page, "Download the cubin").read_bytes()).hexdigest() == manifest["sha256"]
    press(page, "Copy the snippet: Python")
    assert repr(NAME) in page.evaluate("navigator.clipboard.readText()")

    follow(page, "its function, at every M")
    follow(page, "All")
    with download(page, "Export as CSV").open(newline="") as file:
        assert [(row["name"], row["id"]) for row in csv.DictReader(file)] == [(f"'{NAME}", manifest["id"])]


def test_a_function_shows_its_spans_and_losses_on_each_gpu_apart(api, visit):
    fields = SMALL | {"m": "32,64", "name": "up"}
    tuned = [api.tune(fields, gpu=H100), api.tune(fields, api.tuners.of(H200, speedup=0.8), gpu=H200)]
    page = visit("/")
    says(page, ".summary", f"on {H100} geometric mean 1.10× ours is faster ▲ 2 the baseline is faster ▼ 0")
    follow(page, H200)
    says(page, ".summary", f"on {H200} geometric mean 0.80× ours is faster ▲ 0 the baseline is faster ▼ 2")
    page.locator("#speedups .name").first.click()
    says(page, "#dispatch", "1..16 never raced .* 17..32 ▼ 0.\\d+× the baseline is faster .* from 65 never raced")
    says(page, ".chart figcaption", "^▼ cuBLASLt is faster worst in a span that lost cuBLASLt$")
    assert gemmsmith.load(download(page, "Download the bundle"))["up"].spans[0]["speedup"] < 1
    follow(page, H100)
    says(page, "#tuned", "32 ▲ 1.10×.* 64 ▲ 1.10×")
    spans = gemmsmith.load(download(page, "Download the bundle"))["up"].spans
    assert spans == tuned[0]["spans"]
    says(page, "#history", f"slower at 2 of 2 {H200}.* 2 kernels {H100}")
    expect(visit("/kernels").get_by_role("heading", name="Roofline of")).to_have_count(2)


def test_a_revoked_kernel_is_unserved_until_a_retune_and_then_has_a_runner_up(api, visit):
    def revoke(kernel_id):
        page = visit(f"/kernels/{kernel_id}")
        page.get_by_text("Revoke this kernel").click()
        fill(page, Reason="wrong")
        press(page, "Revoke")
        says(page, "h1", "revoked")

    job = api.tune(SMALL | {"m": "32,64"})
    model = add_model(api, {"up": (1, {"m": "32,64"})})
    put(api, "other", 1.1, n=128)
    revoke(first := job["dispatch"][1]["kernel_id"])
    says(visit(f"/kernels/{job['dispatch'][0]['kernel_id']}"), "main", f"has the cubin of {first}")
    says(visit("/"), "#speedups", "2 workloads unserved .* 64 × 64 × 256 .* ▲ 1 .* unserved, and not counted 2")
    says(visit(function_page()), "main", "M = 32.*64 is unserved")
    page = visit(f"/jobs/{job['id']}")
    says(page, "#job", r"The kernel for M = 64 was revoked \(wrong\). Nothing has taken its place")
    expect(page.locator("#job")).not_to_contain_text("serves")

    says(visit(model), "#model", "has no bundle .* still needs kernels for up")
    press(page, "Tune what is missing")
    says(page, "#progress", "0 of 2 workloads tuned")
    second = api.run(open_jobs(api)[0]["id"])["dispatch"][1]["kernel_id"]
    assert second != first
    expect(visit(model).get_by_role("link", name="Download the bundle")).to_be_visible()
    expect(visit("/").locator("#unserved")).to_have_count(0)

    put(api, "runner-up", 0.7, best=False)
    put(api, "runner-up-at-32", 1.1, best=False, m=32)
    revoke(second)
    says(visit("/"), "#speedups", "▲ 2 the baseline is faster ▼ 1 .* ▼ 0.70×")
    says(visit(function_page()), "#tuned", "64 ▼ 0.70×")
    says(visit(f"/jobs/{job['id']}"), "#job", r"was revoked \(wrong\). Another serves in its place: ▼ 0.70×")


def test_a_contended_timing_is_marked_wherever_it_shows(api, visit):
    put(api, "aa", 1.5, raced={"contended": True})
    model = add_model(api, {"up": (1, {})})
    job = api.http.get("/v1/jobs").json()["items"][0]["id"]
    for path in ("/", model, "/functions", function_page(), "/jobs", f"/jobs/{job}", "/kernels", "/kernels/aa"):
        expect(visit(path).locator(".badge.contended").first).to_be_visible()
    follow(page := visit("/"), "1 race")
    expect(page.locator("tbody tr")).to_have_count(1)


def test_the_final_race_explains_a_winner_with_a_slower_sample(api, visit):
    put(api, "aa", 1.5)
    job, winner = api.submit(retune=True).json()["id"], compiled().manifest.schedule
    with api.database.transaction() as session:
        jobs.save_trials(session, job, 64, [Trial(0, replace(winner, band=98), "wrong", detail="at M = 1")])
        jobs.save_trials(session, job, 64, [Trial(1, replace(winner, band=99), "ok", 18)])
        jobs.save_trials(session, job, 64, [Trial(2, winner, "ok", 20)])
        finals.save(session, job, 64, {0: 9, 1: 11, 2: 10})
        jobs.change(session, job, kernel_ids={"64": "aa"})
    order = r"0 9.00 µs – failed certification .* 2 10.00 µs 20.00 µs ★ first .* 1 11.00 µs 18.00 µs \+10.0%"
    says(visit(f"/jobs/{job}"), "#finals", order + ".* The winner was then certified")
    with api.database.transaction() as session:
        finals.save(session, job, 64, {1: 9.5})
    says(visit(f"/jobs/{job}"), "#finals", "1 9.50 µs 18.00 µs ★ first .* a stored kernel, which stayed the best")


def test_joining_a_job_is_said_and_a_double_click_on_cancel_does_not_retune(api, visit):
    api.submit(SMALL | {"name": "theirs"})
    press(page := visit("/submit?m=64&n=64&k=256&dtype=s8&name=mine&arch=sm_90&trials=1"), "Tune")
    says(page, "#job", "already under way as theirs, so you joined .* waits for a worker with a GPU of sm_90")
    press(page, "Cancel")
    expect(page.locator("h1")).to_have_text("theirs cancelled")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.get_by_role("button", name="Retune").hover()  # nor does it if the page has moved
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.reload()
    assert api.count(JobRow) == 1
    press(page, "Retune")
    expect(page.locator("h1")).to_have_text("theirs queued")


def test_the_new_fields_are_in_the_descriptions_the_form_and_the_search(api, visit):
    put(api, "123456", 1.2, dtype="e4m3", gate="halves")
    put(api, "other", 1.2, dtype="f16", b_dtype="s4", group_size=32)
    add_job(api, "job", dtype="e4m3", gate="halves")
    with api.database.transaction() as session:
        session.get(KernelRow, "other").intrinsic = "mma_m16n8k16_f16_f16_f32"
    page = visit(function_page(dtype="e4m3", gate="halves"))
    says(page, "main", r"e4m3, gate=halves .* b float8_e4m3fn or uint8 \[256, 128\], transposed")
    follow(page, "Tune more")
    expect(page.get_by_role("combobox", name="gate")).to_have_value("halves")
    expect(page.get_by_label("top_k", exact=True)).to_be_visible()
    follow(page, "Kernels")
    for words, found in {"gate": "e4m3", "fp8": "e4m3", "1234": "e4m3", "int4": "s4", "mma m16n8k16": "s4"}.items():
        fill(page, Search=words)
        press(page, "Search")
        expect(page).to_have_url(re.compile(f"q={words.split()[0]}"))
        expect(page.locator("tbody tr")).to_have_text([re.compile(found)])
    says(visit("/intrinsics?q=mma m16n8k16 int8"), "tbody", "mma_m16n8k16_s8_s8_s32")


def test_a_function_keeps_the_name_of_the_first_job_that_tuned_it(api, visit):
    api.http.delete(f"/v1/jobs/{api.submit(SMALL | {'name': 'typo'}).json()['id']}")
    put(api, "aa", 1.5)
    api.submit(SMALL | {"name": "up"})
    api.submit(SMALL | {"name": "later"})
    api.http.delete(f"/v1/jobs/{api.submit(SMALL | {'name': 'cancelled', 'm': 1}).json()['id']}")
    for path, name in {"/functions": ".name", "/kernels": ".name", function_page(): "h1"}.items():
        expect(visit(path).locator(name)).to_have_text("up")
    assert list(gemmsmith.load(download(visit(function_page()), "Download the bundle"))) == ["up"]


def test_kernels_that_never_raced_each_other_are_searched_for_again_only_as_the_notice_says(api, visit):
    put(api, "kept", 1.5, m=32)
    put(api, "revoked", 1.5)
    put(api, "runner-up", 1.2, best=False)
    add_job(api, "job")
    api.http.post("/v1/kernels/revoked/revoke", json={"reason": "wrong"})
    page = visit(function_page())
    says(page, "main", "never raced against their neighbours.* searches again only at an M whose best .* revoked")
    follow(page, "One job")
    fill(page, trials=1)
    press(page, "Tune")
    says(page, "h1", "queued")
    job = api.run(open_jobs(api)[0]["id"])
    assert {trial["m"] for trial in api.http.get(f"/v1/jobs/{job['id']}/trials").json()["items"]} == {64}
    expect(visit(function_page()).locator("main")).not_to_contain_text("never raced against")


def test_a_kernel_that_was_copied_from_another_store_leads_to_its_function(api, visit, blank_sqlite, tmp_path):
    shutil.copy(blank_sqlite, tmp_path)
    with serving(Settings.of(tmp_path)) as laptop:
        put(laptop, "aa", 1.5, m=32)
        put(laptop, "bb", 0.8)
        put(laptop, "draft", n=128)
        laptop.command("copy", api.database.settings.database_url)
    assert api.count(JobRow) == 0
    follow(page := visit("/kernels/bb"), "its function, at every M")
    says(page, "#tuned", "32 ▲ 1.50×.* 64 ▼ 0.80×")
    assert list(gemmsmith.load(download(page, "Download the bundle"))) == ["gemm_n64_k256_s8"]
    follow(visit("/kernels/draft"), "its function, at every M")
    says(page, "#tuned", "64 draft")


def test_a_revoked_kernel_gives_its_reason_everywhere_and_leads_to_what_serves(api, visit):
    put(api, "aa", 1.5)
    job = api.submit().json()["id"]
    api.http.post("/v1/kernels/aa/revoke", json={"reason": "=<b>wrong</b> sums"})
    for path in ("/", f"/jobs/{job}", function_page(), "/kernels"):
        says(page := visit(path), "main", "=<b>wrong</b> sums")
    with download(page, "Export as CSV").open(newline="") as file:
        assert [row["revoked_reason"] for row in csv.DictReader(file)] == ["'=<b>wrong</b> sums"]
    visit("/kernels/aa").locator(".primary").click()
    says(page, "main", "M = 64 is unserved")


def test_a_mistake_is_named_in_the_words_of_the_form(api, visit):
    form = "/submit?m=1&n=64&k=64&arch=sm_90&"
    for query, field, problem in [
        ("m=1..x", "m", "needs a whole number at each end"),
        ("dtype=s32", "dtype", "^dtype: s32 is an output type"),
        ("groups=2&top_k=4", "top_k", "at most groups, 2"),
    ]:
        press(page := visit(form + query, 422), "Tune")
        expect(page.locator(f"#{field}[aria-invalid]")).to_have_accessible_description(re.compile(problem))
    page.get_by_label("expert_parallel").check()
    press(page, "Tune")
    follow(page, "Open the function")
    follow(page, "Tune more")
    expect(page.get_by_label("expert_parallel")).to_be_checked()
    expect(visit("/jobs?state=x", 422).locator("#problem")).to_contain_text("state: should be one of queued, running")
    expect(visit("/kernels?q=a%0Ab", 422).locator("#problem")).to_contain_text("q: should have no line break")


def test_an_intrinsic_is_found_as_its_manual_spells_it(visit):
    for search, found, others in [
        ("4-bit mma", "mma_m16n8k64_s4_s4_s32", "_[su]4_"),
        ("16 x 8 x 16", "mma_m16n8k16_f16_f16_f32", "m16n8k16"),
        ("mma.sync.aligned.m16n8k16", "mma_m16n8k16_f16_f16_f32", "^mma_m16n8k16"),
    ]:
        names = visit(f"/intrinsics?q={search}").locator("tbody code").all_text_contents()
        assert found in names and all(re.search(others, name) for name in names), search


def test_a_job_says_who_asked_and_its_place_and_a_cancel_withdraws_only_that_request(api, visit):
    ana, ben = ({"Authorization": f"Bearer {secret(api, name, 'tune')}"} for name in ("ana", "ben"))
    for m, headers in ((1, ana), (2, ana), (2, ben)):
        job = api.http.post("/v1/jobs", json={"workload": SMALL | {"m": m}, "arch": "sm_90"}, headers=headers).json()
    sign_in(page := visit("/jobs"), ana["Authorization"].split()[1])
    says(page, "#jobs", "2 × 64 .* queued number 2 .* by ana .* 1 × 64 .* queued number 1")
    says(visit("/"), "#activity", "Asked for by ana. Waits for .* number 1 in the queue")
    says(visit(f"/jobs/{job['id']}"), "#job", "asked for by ana .* number 2 in the queue")
    press(page, "Cancel")
    says(page, "#job", "queued .* asked for by ben .* Your request is withdrawn")


def test_the_first_command_works_with_no_gpu_that_can_work(api, visit):
    with api.database.transaction() as session:
        membership.fail(session, WorkerRow(id="w", host="h", gpu=H100, arch="sm_90"), "no <b>driver</b>")
    page = visit("/")
    says(page, "#activity", f"No GPU is working.* {H100} .* no <b>driver</b> cannot work")
    _, *arguments = shlex.split(page.locator(".snippet code").inner_text())
    assert "draft" in served_by_hand(api, *arguments).output


def test_the_snippets_of_three_pages_work_side_by_side_whatever_the_name(api, visit, tmp_path):
    name, folder = 'it\'s "$(touch ran)" `touch ran` \\', tmp_path / "project"
    model = add_model(api, {name: (1, {}), "k": (1, {})}, name=name, draft=True)
    kernel_id = api.run(open_jobs(api)[0]["id"])["kernel_id"]
    folder.mkdir()
    shown = []
    for path in (f"/kernels/{kernel_id}", function_page(), model):
        shown.append(visit(path).locator("#use code").all_text_contents())
        subprocess.run(["bash", "-ec", shown[-1][0]], cwd=folder, check=True)
    assert [len(list(subfolder.iterdir())) for subfolder in folder.iterdir()] == [3]
    assert all(path.stat().st_mtime for path in folder.rglob("*"))  # or `make` would keep an older bundle's objects

    for (_, _, python, *_), names in zip(shown, ([name], [name], [name, "k"]), strict=True):
        bundle = re.search(r"load\('(.*?)'\)", python)[1]
        assert f"gemmsmith.load({bundle!r})[{name!r}]" in python
        assert set(gemmsmith.load(folder / bundle)) == set(names)
    calls = " + ".join(re.search(r"declares (\w+)", cmake)[1] + "(0)" for _, cmake, *_ in shown)
    (folder / "app.c").write_text("\n".join([*(c for *_, c in shown), f"int main(void) {{ return {calls}; }}\n"]))
    project = "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_executable(app app.c)\n"
    (folder / "CMakeLists.txt").write_text(project + "\n".join(cmake for _, cmake, *_ in shown))
    subprocess.run("cmake -B build && cmake --build build", shell=True, cwd=folder, check=True)


def test_every_page_fits_a_narrow_dark_window(api, visit):
    put(api, "aa", 0.5, raced={"baseline": "dense s8 cuBLASLt on padded K-major operands, with no epilogue"})
    model = add_model(api, {"long_" * 40: (1, {})}, name="long_" * 40, left_out=["long_" * 90])
    job = api.tune(SMALL | {"m": "32,64", "name": "long_" * 40}, trials=2, retune=True)
    page = visit("/")
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme="dark")
    lists = ["/models", "/functions", "/jobs", "/kernels", "/intrinsics"]
    others = ["/", "/submit?m=1&n=8&k=8", "/submit/file", model, function_page(), f"/jobs/{job['id']}", "/kernels/aa"]
    for path in [*lists, *others, "/kernels/aa/source", "/docs", "/intrinsics/mma_m16n8k16_f16_f16_f32"]:
        assert "Go to the overview" not in visit(path).content()
        assert page.evaluate("document.documentElement.scrollWidth") <= 320, path
        if path in lists:  # which need no scrolling sideways at all
            assert page.evaluate("[...document.querySelectorAll('.scroll')].every(e => e.scrollWidth <= e.clientWidth)")
    page.get_by_role("rowheader").first.scroll_into_view_if_needed()
    assert page.locator(".scroll").first.evaluate("box => (box.scrollLeft = 150, box.scrollLeft)")
    expect(page.get_by_role("rowheader").first).to_be_in_viewport(ratio=1)
    page.locator("[data-thread='5']").last.hover()
    expect(page.locator(".held")).to_have_count(8 + 4 + 4)


def test_an_unknown_address_gets_a_page_and_the_reference_has_an_index(visit):
    page = visit("/nowhere", 404)
    says(page, "main", "There is no page at /nowhere")
    follow(page, "API")
    follow(page, "POST /v1/jobs")
    expect(page.locator(":target")).to_contain_text("joins the open job")
    follow(page, "a workload's fields")
    says(page, ":target", "dtype .* gate .* none \\| halves \\| interleaved")
    assert (
        page.request.get(page.url.replace("/docs", "/v1/no"), headers={"Accept": "text/html"}).json()["status"] == 404
    )


def test_signing_in_and_out(api, site, visit):
    laptop, spare = (secret(api, name, "tune") for name in ("laptop", "spare"))
    sign_in(page := visit("/jobs?state=failed", 422), "gms_wrong")
    expect(page.locator("#token")).to_have_accessible_description(re.compile("not valid"))
    sign_in(page, laptop)
    expect(page).to_have_url(f"{site.url}/jobs?state=failed")
    assert page.evaluate("document.cookie") == ""

    visit("/")
    with api.database.transaction() as session:
        tokens.revoke(session, "laptop")
    expect(refresh(page).locator("h1")).to_have_text("Sign in")
    sign_in(page, spare)
    press(page, "Sign out")
    expect(page.locator("h1")).to_have_text("Sign in")
    assert page.context.cookies() == []


def test_signing_in_keeps_what_was_typed_and_a_reader_gets_no_controls(api, site, visit):
    put(api, "aa", 1.5)
    model = add_model(api, {"up": (1, {"m": [1, 64]})})
    api.http.delete(job := f"/v1/jobs/{open_jobs(api)[0]['id']}")
    site.app, reader = create_app(api.database, Policy(anonymous_reads=True)), secret(api, "reader", "read")
    fill(page := visit("/submit"), m="1, 16", n=64, k=64, name=NAME)
    press(page, "Sign in to tune")
    sign_in(page, reader)
    for name, value in {"m": "1, 16", "k": "64", "name": NAME}.items():
        expect(page.locator(f"#{name}")).to_have_value(value)
    says(page, "main", "Your token can only read")
    for path in ("/submit", "/submit/file", "/models", model, function_page(), job.removeprefix("/v1"), "/kernels/aa"):
        controls = "main form[method=post] button, #upload, a[href^='/submit']:not(.tabs a)"
        expect(visit(path).locator(controls)).to_have_count(0)

    press(page, "Sign out")
    visit("/kernels?q=aa")
    follow(page, "Sign in")
    sign_in(page, reader)
    expect(page).to_have_url(f"{site.url}/kernels?q=aa")
