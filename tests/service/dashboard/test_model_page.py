"""A model's page, in a browser."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from browser import LLAMA, download, fill, follow, open_jobs, press, refresh, says
from dashboard_store import add_model, add_spans, put
from in_process import H100, H200, SMALL, on_sqlite
from playwright.sync_api import expect
from sqlalchemy import event
from support import eventually
from typer.testing import CliRunner

import gemmsmith
from gemmsmith.service import cli
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.store.tables import now

pytestmark = on_sqlite

BOTH = {"m": [1, 2]}


def two_layers(api, **options):
    """Tuned at two values of M. `down` loses at the first."""
    for name, n, speedups in (("up", 64, (1.5, 1.5)), ("down", 128, (0.5, 2.0))):
        for m, speedup in enumerate(speedups, 1):
            put(api, f"{name}{m}", speedup, m=m, n=n)
    return add_model(api, {"up": (1, BOTH), "down": (3, BOTH | {"n": 128})}, **options)


def listed_as(visit, pattern):
    for path, part in (("/models", "#models"), ("/", "#activity")):
        says(visit(path), part, pattern)


def test_a_revocation_marks_the_model_and_says_which_m_is_unserved_and_why(api, visit):
    model = two_layers(api)
    listed_as(visit, "model .*tuned")
    api.http.post("/v1/kernels/down1/revoke", json={"reason": "wrong sums"})
    listed_as(visit, "model .*1 layer unserved")
    says(page := visit(model), "#total", "for 1 token .* counts 1 of 2 layers.* 1 unserved 2")
    says(page, "#layers", r"down .* unserved M = 1 is unserved: its kernel was revoked \(wrong sums\)")
    expect(page.get_by_role("link", name="Download the bundle")).to_have_count(0)

    press(page, "Tune what is missing")
    listed_as(visit, "model .*1 layer to go")
    put(api, "new", 1.2, m=1, n=128)
    api.http.delete(f"/v1/jobs/{open_jobs(api)[0]['id']}")
    listed_as(visit, "model .*tuned")
    assert sorted(gemmsmith.load(download(visit(model), "Download the bundle"))) == ["down", "up"]


def test_a_model_with_layers_left_out_is_not_called_tuned(api, visit):
    model = two_layers(api, left_out=["q: no kernel", "k: no kernel"])
    listed_as(visit, "partly tuned 2 left out")
    says(visit(model), "#model", "This is not the whole model: 2 more")


def test_tuning_on_another_gpu_leaves_the_first_tab_as_it_was(api, visit):
    model = two_layers(api, gpu=H100)
    put(api, "elsewhere", 1.1, H200, m=1)
    before = visit(model).locator("#model").inner_text()
    follow(page := visit(model), H200)
    says(page, "#layers", f"up .* M = 2 is unserved: it was never tuned on {H200}")
    press(page, "Tune what is missing")
    says(page, "#progress", "0 of 4 workloads tuned It waits for .* number 1 in the queue")
    assert [job["gpu"] for job in open_jobs(api)] == [H200, H200]
    assert visit(model).locator("#model").inner_text() == before
    for job in open_jobs(api):
        api.http.delete(f"/v1/jobs/{job['id']}")
    assert visit(model).locator("#model").inner_text() == before
    follow(page, H200)
    says(page, "#layers", "down .* M = 1, 2 is unserved: its job was cancelled")
    listed_as(visit, "model .*tuned")


def test_any_number_of_tokens_can_be_typed_and_shows_the_span_that_holds_it(api, visit):
    put(api, "low", 1.5, m=32)
    put(api, "high", 1.5, m=128)
    spans = [("low", 33, 80, 0.9), ("high", 81, 128, 1.2)]
    add_spans(api, "low", "high", spans)
    page = visit(add_model(api, {"up": (1, {"m": [32, 128]})}))
    for tokens, row in {
        64: "▼ 0.90× the baseline is faster at worst, for M = 33..80",
        100: "▲ 1.20× at worst, for M = 81..128",
        500: "served, but never raced at this M",
    }.items():
        fill(page, **{"Another number of tokens": tokens})
        press(page, "Show")
        says(page, "#layers", f"at {tokens} tokens .* {row}")


def test_layers_are_sorted_and_keep_their_share_in_a_narrow_window(api, visit):
    page = visit(two_layers(api))
    page.set_viewport_size({"width": 360, "height": 640})
    expect(page.get_by_text("75%")).to_be_visible()
    for heading, order in (("Share", "down up"), ("Share", "up down"), ("Speedup", "down up")):
        page.get_by_role("link", name=heading).click()
        expect(page.locator("#layers .name")).to_have_text(order.split())


@pytest.mark.parametrize(
    ("engine", "code"),
    [
        ({"name": "torch"}, r"bundle = gemmsmith.load\('FOLDER'\) gemmsmith.torch.swap\(model, bundle\)"),
        (
            {"name": "vllm", "tp": 2, "ep": 2},
            """serve .* '{"gemmsmith": {"bundle": "FOLDER"}}' --tensor-parallel-size 2 --enable-expert-parallel""",
        ),
    ],
)
def test_a_model_for_an_engine_shows_how_to_serve_it(api, visit, engine, code):
    page = visit(two_layers(api, engine=engine))
    folder = page.locator(".snippet code").first.inner_text().split()[2]
    says(page, "#use", code.replace("FOLDER", folder))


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


def test_a_model_of_2000_layers_is_polled_seldom_and_costs_no_more_queries_than_a_small_one(api, visit):
    def queries_for(path):
        """Not through the browser, whose open pages would add their polls."""
        statements = []
        event.listen(api.database.engine, "before_cursor_execute", note := lambda *call: statements.append(call[2]))
        api.http.get(path).raise_for_status()
        event.remove(api.database.engine, "before_cursor_execute", note)
        return len(statements)

    def model_of(count, shapes):
        layers = [{"name": f"layer{index}", "job_id": job_ids[index % shapes]} for index in range(count)]
        return api.http.post("/v1/models", json={"name": "model", "layers": layers}).json()["url"]

    for n in range(1, 13):
        put(api, f"kernel{n}", 1.5, n=64 * n)
    job_ids = [api.submit(SMALL | {"n": 64 * n, "m": [1, 64]}).json()["id"] for n in range(1, 13)]
    small = model_of(4, shapes=2)
    few = queries_for(small), queries_for("/")
    large = model_of(2000, shapes=12)
    assert 0 < queries_for(large) <= few[0] and 0 < queries_for("/") <= few[1]

    expect(visit(small).locator("#model")).to_have_attribute("hx-trigger", "every 2s")
    expect((page := visit(large)).locator("#model")).to_have_attribute("hx-trigger", "every 10s")
    follow(page, "Next →")
    expect(page.locator("#layers .name")).to_have_text([f"layer{index}" for index in range(50, 100)])
    for job_id in job_ids:
        api.http.delete(f"/v1/jobs/{job_id}")
    expect(refresh(page).locator("#model[hx-trigger]")).to_have_count(0)


def test_a_model_that_pytorch_tunes_gets_its_page_and_names_its_functions(api, site, visit, capsys):
    torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
    from gemmsmith.torch import tune

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mixer = torch.nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)

    api.register()
    with ThreadPoolExecutor(1) as pool:
        tuning = pool.submit(tune, Block(), m=1, trials=1, server=site.url)
        eventually(lambda: [api.run(job["id"]) for job in open_jobs(api)] == [] and tuning.done())
        assert tuning.result().covered == 1
    page = visit(re.search(rf"page is {site.url}(\S+)", capsys.readouterr().err)[1])
    says(page, "#model", "Block 1 layer in 1 job .* for PyTorch .* mixer 1 × 64 × 64 .* ▲ 1.10× .* torch.swap")
    expect(visit("/functions").locator(".name")).to_have_text("mixer")
    listed_as(visit, "Block .*tuned")


def test_a_file_that_the_command_tunes_gets_its_page(api, site, visit, tmp_path):
    (folder := tmp_path / "tiny-llama").mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA))
    options = "--m=16", "--arch=sm_90", "--server", site.url, "--timeout=0"
    result = CliRunner().invoke(cli.app, ["tune", str(folder / "config.json"), *options])
    page = visit(re.search(rf"its page is {site.url}(\S+)", result.output)[1])
    says(page, "#model", "tiny-llama 8 layers in 5 jobs")
    says(page, "#layers", "v 16 × 128 × 256 · f16 12 queued shared with k .* head .* 1 queued")
