"""The dashboard in Chromium. One tab and one server show each test's own store, with a stand-in for the GPU."""

import csv
import hashlib
import json
import re
import shlex
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest
import uvicorn
from dashboard_store import add_job, add_model, compiled, function_page, put
from in_process import H100, H200, SMALL
from playwright.sync_api import expect, sync_playwright
from support import eventually
from typer.testing import CliRunner

import gemmsmith
from gemmsmith.service import cli
from gemmsmith.service.http.access import Policy
from gemmsmith.service.jobs import finals
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.server.app import create_app
from gemmsmith.service.store import registry, tokens
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.store.tables import JobRow, KernelRow, WorkerRow, now
from gemmsmith.service.workers import membership
from gemmsmith.tuner.measure.trial import Trial

PATIENCE_MS = 60_000
NAME = "=<img src=x onerror=alert(1)> 'q\"kv'"
ABORTED = "htmx:afterRequest", "htmx:sendAbort"  # logged when leaving a page cuts its refresh short
LLAMA = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 12, "torch_dtype": "float16"}

# Lets `refresh` run at once the timers by which a page polls.
TIMERS = """{
  const start = setTimeout, waiting = new Map();
  window.setTimeout = (run, delay) => {
    const id = start(() => (waiting.delete(id), run()), delay);
    if (delay >= 1000) waiting.set(id, run);
    return id;
  };
  window.hurry = () => [...waiting].forEach(([id, run]) => (clearTimeout(id), waiting.delete(id), run()));
}"""

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def tab():
    chromium = shutil.which("chromium-headless-shell") or shutil.which("chromium")  # the first takes far less CPU
    assert chromium, "these tests need `chromium-headless-shell` or `chromium` on the PATH"
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium)
        context = launched.new_context(permissions=["clipboard-read", "clipboard-write"])
        context.add_init_script(TIMERS)
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()


@pytest.fixture(scope="module")
def site():
    async def serve(scope, receive, send):
        await site.app(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        site = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        server = uvicorn.Server(uvicorn.Config(serve, lifespan="off", log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield site
        server.should_exit = True
        thread.join()


@pytest.fixture
def store_settings(blank_sqlite, tmp_path):
    shutil.copy(blank_sqlite, tmp_path)
    return Settings.of(tmp_path)


@pytest.fixture
def visit(tab, site, api):
    """Opens a path. The test fails on any error in the console, any dialog, and any request elsewhere."""
    site.app, faults, allowed = create_app(api.database), [], []

    def logged(message):
        if message.type not in ("error", "warning") or message.text.startswith(ABORTED):
            return
        if not (allowed and f"status of {allowed.pop(0)}" in message.text):
            faults.append(message.text)

    def requested(request):
        if not request.url.startswith(f"{site.url}/"):
            faults.append(request.url)

    def open_page(path, *refusals):
        """Chromium logs each answer with a 4xx, so a test names those that it is about to ask for."""
        allowed.extend(refusals)
        tab.goto(site.url + path)
        return tab

    listeners = {"console": logged, "request": requested}
    listeners |= dict.fromkeys(("pageerror", "dialog"), lambda fault: faults.append(fault))
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.emulate_media(color_scheme="light")
    yield open_page
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.context.clear_cookies()
    assert faults == []


def fill(page, **fields):
    for name, value in fields.items():
        page.get_by_label(name, exact=True).fill(str(value))


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def says(page, selector, pattern):
    """`pattern` is a regular expression in which a space stands for any white space."""
    expect(page.locator(selector)).to_contain_text(re.compile(pattern.replace(" ", r"\s*"), re.S))


def refresh(page):
    """As if each part of the page that refreshes itself had waited for its turn."""
    page.evaluate("hurry()")
    return page


def download(page, link):
    with page.expect_download() as started:
        follow(page, link)
    return started.value.path()


def choose_file(page, name, content):
    page.get_by_label("File", exact=True).set_input_files({"name": name, "mimeType": "", "buffer": content.encode()})


def command(*arguments):
    result = CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def open_jobs(api):
    return api.http.get("/v1/jobs", params={"state": "queued"}).json()["items"][::-1]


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
    says(page, "#job", "The kernel for M = 64 was revoked. Nothing has taken its place")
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
    says(visit(f"/jobs/{job['id']}"), "#job", "was revoked. Another serves in its place: ▼ 0.70×")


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


def test_an_upload_becomes_a_model_with_every_name_a_bundle_and_a_lock(api, site, visit, tmp_path):
    rows = "name,m,n,k,dtype\nk,32,64,256,s8\nv,32,64,256,s8\nout,64,64,256,s8\n"
    api.submit(SMALL | {"name": "theirs"})
    page = visit("/submit/file")
    choose_file(page, "tiny.csv", rows + "broken,1,0,1,s8\n")
    says(page, "#preview", "1 row left out line 5.* 3 layers in 2 jobs, with 2 workloads.* v shares the job of k")
    page.get_by_label("arch").select_option("sm_90")
    fill(page, trials=0)
    press(page, "Tune them all")
    expect(page.locator("#trials[aria-invalid=true] + [role=alert]")).to_contain_text("trials: should be greater")
    fill(page, trials=1)
    press(page, "Tune them all")
    says(
        page,
        "#model",
        "tiny.csv 3 layers in 2 jobs .* 0 of 2 workloads tuned .* under way for out, so this model joined",
    )
    says(page, "#layers", "k 32 .* v 32 .* shared with k out 64 .* shared with theirs")
    says(page, "#left-out", "line 5: n:")

    for job in open_jobs(api):
        api.run(job["id"])
    says(refresh(page), "#total", "GEMM time for 32 tokens .* ▲ 1.10× .* counts 2 of 3 layers")
    follow(page, "64")
    says(page, "#total", "GEMM time for 64 tokens .* counts 1 of 3 layers")
    lock, bundle = download(page, "Lock file"), download(page, "Download the bundle")
    assert sorted(gemmsmith.load(bundle)) == ["k", "out", "v"]
    (tmp_path / "tiny.csv").write_text(rows)
    fetched, ours = tmp_path / "fetched.tar.gz", tmp_path / "ours.lock"
    command("fetch", "--lock", lock, "--server", site.url, "--out", fetched, "--cache-dir", tmp_path / "cache")
    assert fetched.read_bytes() == bundle.read_bytes()
    command("lock", tmp_path / "tiny.csv", "--lock", ours, "--server", site.url, "--gpu", H100, "--arch", "sm_90")
    assert ours.read_text() == lock.read_text()


def test_a_model_tells_the_time_left_at_its_own_pace(api, visit):
    api.register()
    model = add_model(api, {"up": (1, {}), "down": (1, {"n": 128})}, trials=10)
    says(visit(model), "#progress", "0 of 2 workloads tuned It waits for")
    with api.database.transaction() as session:
        began = now() - timedelta(minutes=10)
        jobs.change(
            session, open_jobs(api)[0]["id"], state="running", worker_id="worker", started_at=began, trials_done=10
        )
    api.register()
    says(visit(model), "#progress", "about 30 min left")


def test_a_held_click_tunes_and_enter_only_previews(api, visit):
    page = visit("/submit/file")
    page.get_by_label("arch").select_option("sm_80")
    choose_file(page, "a.csv", "m,n,k\n1,64,64\n")
    says(page, "#preview", "1 × 64 × 64")
    fill(page, m="16,384")
    page.keyboard.press("Enter")
    expect(page.locator("#m")).to_have_accessible_description(re.compile("one number or several; write 16384 or"))
    expect(page.get_by_role("button", name="Tune them all")).to_be_disabled()
    fill(page, m="16, 384")
    page.keyboard.press("Enter")
    says(page, "#preview", "{16, 384} × 64")
    assert api.count(JobRow) == 0
    fill(page, m=7)
    page.get_by_role("button", name="Tune them all").hover()
    page.mouse.down()
    says(page, "#preview", "7 × 64")  # the preview is replaced while the button is held
    page.mouse.up()
    expect(page).to_have_url(re.compile("/models/"))
    assert [job["workload"]["m"] for job in open_jobs(api)] == [7]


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


def test_a_quantised_config_is_tuned_in_its_own_types_or_in_those_given(api, visit):
    page = visit("/submit/file")
    fill(page, m=16)
    page.get_by_label("arch").select_option("sm_90")
    choose_file(page, "config.json", json.dumps(LLAMA | {"quantization_config": {"quant_method": "other"}}))
    says(page, "#preview", "7 rows left out .* dtype f16 gives it in 16 bits")
    expect(page.locator("#upload")).not_to_contain_text("--")
    page.get_by_text("Quantised types").click()
    page.get_by_label("b_dtype").select_option("u4")
    fill(page, group_size=128)
    says(page, "#previewed", "q 12 16 × 256 × 256 f16 × u4, group_size=128 .* head 1 16 × 1024 × 256 f16 $")

    fill(page, group_size="", model="tiny-awq")
    page.get_by_label("b_dtype").select_option("")
    awq = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
    choose_file(page, "config.json", json.dumps(LLAMA | {"quantization_config": awq}))
    says(page, "#previewed", "f16 × u4, group_size=64, zero_point")
    press(page, "Tune them all")
    says(page, "#model", "tiny-awq 8 layers in 5 jobs")


def test_a_file_that_the_command_tunes_gets_its_page(api, site, visit, tmp_path):
    (folder := tmp_path / "tiny-llama").mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA))
    options = "--m=16", "--arch=sm_90", "--server", site.url, "--timeout=0"
    result = CliRunner().invoke(cli.app, ["tune", str(folder / "config.json"), *options])
    page = visit(re.search(rf"its page is {site.url}(\S+)", result.output)[1])
    says(page, "#model", "tiny-llama 8 layers in 5 jobs")
    says(page, "#layers", "v 16 × 128 × 256 · f16 12 queued shared with k .* head .* 1 queued")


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
        shown.append(visit(path).locator(".snippet code").all_text_contents())
        subprocess.run(["bash", "-ec", shown[-1][0]], cwd=folder, check=True)
    assert [len(list(subfolder.iterdir())) for subfolder in folder.iterdir()] == [3]
    assert all(path.stat().st_mtime for path in folder.rglob("*"))  # or `make` would keep an older bundle's objects

    for (_, _, python), names in zip(shown, ([name], [name], [name, "k"]), strict=True):
        bundle = re.search(r"load\('(.*?)'\)", python)[1]
        assert f"gemmsmith.load({bundle!r})[{name!r}]" in python
        assert set(gemmsmith.load(folder / bundle)) == set(names)
    declared = [re.search(r"(\S+) declares (\w+)", cmake).groups() for _, cmake, _ in shown]
    includes = "".join(f'#include "{header}"\n' for header, _ in declared)
    calls = " + ".join(f"{symbol}(0)" for _, symbol in declared)
    (folder / "app.c").write_text(f"{includes}int main(void) {{ return {calls}; }}\n")
    project = "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_executable(app app.c)\n"
    (folder / "CMakeLists.txt").write_text(project + "\n".join(cmake for _, cmake, _ in shown))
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
    page.locator("[data-thread='5']").first.hover()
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


def secret(api, name, scope):
    with api.database.transaction() as session:
        return tokens.create(session, name, scope)


def sign_in(page, token):
    fill(page, Token=token)
    page.keyboard.press("Enter")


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
