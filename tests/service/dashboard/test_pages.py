"""What the pages say and refuse: on each kind of database, unless the test has no query of its own to try."""

import csv
import html
import io
import json
import re
from dataclasses import replace
from itertools import product

import pytest
from dashboard_store import OWN, add_job, add_model, compiled, function_page, put, snippets, text
from fastapi.routing import iter_route_contexts
from in_process import H100, H200, SLOW, SMALL, on_sqlite
from sqlalchemy import event, update

from gemmsmith.intrins.catalogue import CATALOGUE
from gemmsmith.service.dashboard import kernels as kernels_page
from gemmsmith.service.http import access
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.kernels import best, places, results, store
from gemmsmith.service.kernels.inventory import Inventory
from gemmsmith.service.store.tables import JobRow, KernelRow
from gemmsmith.tuner.measure.trial import Trial
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.spec import Spec


def listed(api, **query):
    rows = csv.DictReader(io.StringIO(api.http.get("/kernels.csv", params=query).text))
    return [row["id"] for row in rows]


def test_an_empty_installation_shows_how_to_begin(api):
    page = text(api.http.get("/"))
    assert "No GPU is attached" in page
    assert "gemmsmith tune 16x4096x4096 --dtype bf16 --draft --server http://localhost" in page
    assert "No kernel matches" in text(api.http.get("/kernels"))


def test_every_view_says_where_cublaslt_is_faster(api):
    put(api, "wins", 2.0, m=1)
    put(api, "loses", 0.9996, m=2)
    put(api, "displaced", 0.1, m=2, best=False)
    one, both = (api.submit(SMALL | {"m": m}).json() for m in (2, [1, 2]))
    overview = text(api.http.get("/"))
    assert "geometric mean 1.41× ours is faster ▲ 1 the baseline is faster ▼ 1" in overview
    assert "0.10×" not in overview
    for path in ("/", "/jobs", "/kernels", "/kernels/loses", f"/jobs/{both['id']}", function_page()):
        assert "▼ 0.999× cuBLASLt is faster" in text(api.http.get(path)), path
    assert "cuBLASLt is faster ▼ 0.999×" in text(api.http.get(f"/jobs/{one['id']}"))
    assert "▼ slower at 1 of 2" in text(api.http.get("/jobs"))
    rows = csv.DictReader(io.StringIO(api.http.get("/kernels.csv?status=best").text))
    assert {row["id"]: row["faster"] for row in rows} == {"wins": "gemmsmith", "loses": "cuBLASLt"}


def test_the_overview_keeps_the_winners_of_pinned_searches_apart(api):
    put(api, "dp4a", 0.08, pinned=True, m=1)
    assert "has ended yet Not counted: 1 kernel from searches" in text(api.http.get("/"))
    put(api, "open", 1.2, m=2)
    overview = text(api.http.get("/"))
    assert re.search(
        "geometric mean 1.20× ours is faster ▲ 1 the baseline is faster ▼ 0 .* Not counted: 1 kernel", overview
    )
    assert "0.08×" not in overview
    assert [listed(api, status=status) for status in ("best", "unpinned", "pinned")] == [
        ["open", "dp4a"],
        ["open"],
        ["dp4a"],
    ]


def test_search_and_filters(api):
    put(api, "aa", 1.5, m=1)
    put(api, "aa", 0.5, m=1, gpu=H200, best=False)
    put(api, "bb", 0.8, m=2, n=128, dtype="u8")
    put(api, "cc", m=3)
    put(api, "dd", 1.2, m=4)
    api.submit(SMALL | {"n": 128, "dtype": "u8", "name": "100%_Up"})
    assert api.http.post("/kernels/dd/revoke", data={"reason": "<wrong>"}, headers=OWN).status_code == 303
    with api.database.transaction() as session:
        session.execute(update(KernelRow).filter_by(id="cc").values(generator="older"))
    expected = {
        "": "dd cc bb aa aa",
        "show=wins": "aa dd",
        "show=losses": "aa bb",
        "show=losses&dtype=u8": "bb",
        f"gpu={H200}": "aa",
        "arch=sm_80": "",
        "status=best": "bb aa",
        "status=verified": "bb aa aa",
        "status=draft": "cc",
        "status=stale": "cc",
        "status=revoked": "dd",
        "q=%_u": "bb",
        "q=1%0": "",
        "q=2 × 128 × 256": "bb",
        "q=64x256": "dd cc aa aa",
        "q=128 U8": "bb",
        "q=cc": "cc",
        "q=9999999999x1x1 99999999999999999999999 ';--": "",
    }
    for query, ids in expected.items():
        assert " ".join(listed(api, **dict(re.findall(r"(\w+)=([^&]*)", query)))) == ids, query
    assert "draft stale" in text(api.http.get("/kernels/cc"))
    assert "Revoked by local: <wrong>" in text(api.http.get("/kernels/dd"))
    assert "▼ 0.50×" in text(api.http.get("/kernels/aa", params={"gpu": H200})).partition("Schedule")[0]


@pytest.mark.parametrize("show", ["newest", "wins", "losses"])
def test_paging_meets_every_row_once_whatever_the_ties(api, monkeypatch, show):
    monkeypatch.setattr(kernels_page, "PAGE_SIZE", 1)
    for m, speedup in enumerate((1.1, 1.1, None, 0.9, 0.9, 0.7, 1.3), 1):
        for gpu in (H100, H200):
            put(api, f"k{m}", speedup, gpu, m=m)
    seen, following = [], [f"?show={show}"]
    while following:
        page = api.http.get(f"/kernels{html.unescape(following[0])}").text
        seen += re.findall(r'class="name" href="/kernels/(\w+)', page)
        following = re.findall(r'rel="next" href="([^"]+)', page)
    assert seen == listed(api, show=show)
    assert len(seen) == {"newest": 13, "wins": 6, "losses": 6}[show]


def test_a_running_job_shows_its_trials_and_why_they_failed(api):
    put(api, "earlier", 1.25)
    api.register()
    job, fast = api.submit(retune=True, trials=9).json(), compiled().manifest.schedule
    trials = [
        Trial(0, replace(fast, band=99), "ok", 30, elapsed_s=1),
        Trial(1, replace(fast, stages=9), "wrong", detail="D[3, 5] is <b>7</b>", elapsed_s=2),
        Trial(2, fast, "ok", 20, elapsed_s=3),
    ]
    with api.database.transaction() as session:
        jobs.change(session, job["id"], state="running", worker_id="worker", ran_on=H100)
        jobs.save_trials(session, job["id"], SMALL["m"], trials)
    response = api.http.get(f"/jobs/{job['id']}", params={"sort": "-time"})
    page = text(response)
    assert re.search(r"1 – wrong .*D\[3, 5\] is <b>7</b> 0 30.00 µs ok .* 2 20.00 µs ok", page)
    assert f"band 0% {fast.band} +50.0% (99)" in page
    chart = json.loads(re.search(r"data-chart='([^']*)'", response.text)[1])
    series = {series["label"]: [point[:2] for point in series["points"]] for series in chart["series"]}
    assert series["best so far"] == [[1, 30], [3, 20], [3, 20]]
    assert series["cuBLASLt, 12.50 µs"] == [[1, 12.5]]
    assert "3 of 9 trials" in text(api.http.get("/"))


@pytest.mark.parametrize(
    ("fields", "field", "says"),
    [
        ({"m": ""}, "m", "is required"),
        ({"m": "1..16,384"}, "m", "write 16384 or"),
        ({"lda": "3"}, "lda", "256"),
        ({"seconds": "nan"}, "seconds", "should be"),
        ({"intrinsics": "mma, wgmmma"}, "intrinsics", "did you mean wgmma"),
        ({"arch": ""}, "arch", "is required"),
        ({"gpu": "A\x00"}, "gpu", "control character"),
    ],
)
@on_sqlite
def test_an_error_stands_beside_its_field_and_the_rest_is_kept(api, fields, field, says):
    response = api.http.post("/submit", data=SMALL | {"arch": "sm_90", "name": '"kept"'} | fields, headers=OWN)
    assert response.status_code == 422
    assert says in re.search(f'id="{field}-note" class=error>([^<]*)', response.text)[1]
    assert 'value="&#34;kept&#34;"' in response.text
    assert api.count(JobRow) == 0


def test_a_refused_workload_of_a_file_is_named_and_holds_no_other_back(api):
    file = b"name,m,n,k,dtype\nnew,1,64,64,e4m3\nold,1,64,64,f16\n"
    sent = api.http.post("/submit/file", files={"file": file}, data={"arch": "sm_80"}, headers=OWN)
    assert re.search(
        "1 layer in 1 job.* 1 left out .* new: arch: nothing on sm_80", text(api.http.get(sent.headers["Location"]))
    )
    assert [job["name"] for job in api.http.get("/v1/jobs").json()["items"]] == ["old"]
    assert "not UTF-8" in text(api.http.post("/submit/file/preview", files={"file": b"\xff"}, headers=OWN))


@on_sqlite
def test_an_error_of_an_upload_stands_beside_its_field_or_else_the_file(api):
    good = b"m,n,k\n1,64,64\n"
    for file, values, field in [
        (good, {"tp": "0"}, "tp"),
        (good, {}, "arch"),
        (b"", {}, "file"),
        (good, {"n": "x"}, "file"),
    ]:
        page = api.http.post("/submit/file", files={"file": file}, data=values, headers=OWN).text
        assert re.findall(r'id="(\w+)-note" hx-swap-oob="true" class=error', page) == [field]


def test_a_bad_address_gets_a_page_that_says_why(api):
    job = api.submit().json()["id"]
    put(api, "draft")
    for path, status, says in [
        ("/jobs/none", 404, "no job has the id none"),
        (f"/jobs/{job}?m=5", 404, "does not tune m = 5"),
        (f"/jobs/{job}?sort=luck", 422, "sort: should be one of number"),
        ("/jobs?page=0", 422, "page"),
        ("/kernels?q=%00", 422, "q:"),
        ("/kernels?after=gone", 404, "start the search again"),
        ("/kernels?after=draft&show=wins", 404, "start the search again"),
        ("/kernels/none/download.cubin", 404, "no kernel"),
        ("/functions/none", 404, "no function has the id none"),
        (function_page() + "?gpu=Other", 404, "never tuned on Other"),
        (function_page() + "/bundle.tar.gz?prefix=a-b", 422, "prefix: should be"),
        ("/models/none/gemmsmith.lock", 404, "no model has the id none"),
        ("/intrinsics?arch=sm_1", 422, "not a supported architecture"),
        ("/intrinsics/<b>", 404, "no intrinsic is named <b>"),
    ]:
        assert says in text(api.http.get(path), status), path


@on_sqlite
def test_no_form_can_be_sent_from_another_site(api):
    api.http.cookies[access.COOKIE] = api.token("admin")["Authorization"].split()[1]
    posts = [context.path for context in iter_route_contexts(api.http.app.routes) if "POST" in (context.methods or ())]
    forms = [re.sub("{.*}", "any", path) for path in posts if not path.startswith("/v1/")]
    assert {"/submit", "/sign-in", "/kernels/any/revoke"} < set(forms)
    for path in forms:
        for headers in (
            {},
            {"Origin": "null"},
            {"Origin": "http://localhost:1"},
            OWN | {"Sec-Fetch-Site": "same-site"},
        ):
            assert api.http.post(path, headers=headers).status_code == 403, (path, headers)


@on_sqlite
def test_revoking_needs_admin_and_a_reason(api):
    put(api, "aa", 1.5)
    tuner, admin = api.token("tune") | OWN, api.token("admin") | OWN
    assert "Revoke" not in text(api.http.get("/kernels/aa", headers=tuner))
    assert api.http.post("/kernels/aa/revoke", data={"reason": "no"}, headers=tuner).status_code == 403
    assert "reason" in text(api.http.post("/kernels/aa/revoke", data={"reason": " "}, headers=admin), 422)
    assert api.http.get("/v1/kernels/aa", headers=admin).json()["status"] == "verified"


@on_sqlite
def test_signing_in_leads_only_to_this_site(api):
    form = {"token": api.token("read")["Authorization"].split()[1]}
    for back in ("//elsewhere.invalid", "/\\elsewhere.invalid", "/\t/elsewhere.invalid", "https://elsewhere.invalid"):
        assert api.http.post("/sign-in", params={"next": back}, data=form, headers=OWN).headers["Location"] == "/"


@on_sqlite
def test_an_intrinsic_of_each_family_has_a_page(api):
    for family, intrinsic in {intrinsic.family: intrinsic for intrinsic in CATALOGUE.values()}.items():
        assert ("opaque" in text(api.http.get(f"/intrinsics/{intrinsic.name}"))) == family.startswith("wmma")
    page = text(api.http.get("/intrinsics", params={"q": "m8n8k32", "family": "wmma", "dtype": "s4"}))
    assert "wmma_m8n8k32_s4_s4_s32 sm_75 and later a=32 b=32 d=8 Exists only for row-major A" in page


@on_sqlite
def test_the_reference_has_every_route_and_no_dead_link(api):
    response = api.http.get("/docs")
    for path, operations in api.http.get("/openapi.json").json()["paths"].items():
        assert all(f"{method.upper()} {path} " in text(response) for method in operations)
    assert set(re.findall(r'href="#([^"]+)', response.text)) <= set(re.findall(r' id="([^"]+)', response.text))


@on_sqlite
def test_a_function_s_page_lists_the_arrays_of_its_snippet_as_pack_takes_them(api):
    fields = {"dtype": "bf16", "b_dtype": "u4", "group_size": 32, "groups": 4, "top_k": 2, "gate": "halves"}
    put(api, "aa", 1.5, **fields)
    add_job(api, "job", **fields)
    response = api.http.get(function_page(**fields))
    assert snippets(response)[2].splitlines()[-3:] == [
        "b = gemm.pack(values, scales=scales)  # once",
        'down = gemm.pack(down_values, scales=down_scales, operand="down")  # once',
        "d = gemm(a, b, ids=ids, weights=weights, down=down)",
    ]
    for array in ("values uint8 [4, 256, 128]", "scales bfloat16 [4, 8, 128]", "down_scales bfloat16 [4, 2, 256]"):
        assert f" {array} ·" in text(response)


@on_sqlite
def test_a_kernel_s_page_names_the_routing_of_its_race(api):
    put(api, "aa", 1.5, raced={"routing": "all even"})
    assert "depends on the routing. Those of the race were all even." in text(api.http.get("/kernels/aa"))


@on_sqlite
def test_a_snippet_with_a_bad_token_fails_and_is_not_sent_to_sign_in(api):
    api.token("read")
    assert api.http.get("/models/any/bundle.tar.gz", headers={"Authorization": "Bearer"}).status_code == 401


def test_words_find_types_fields_layers_intrinsics_and_ids(api):
    kinds = {
        "123456aa": {"dtype": "f16", "b_dtype": "u4", "group_size": 32, "zero_point": True},
        "256b": {"dtype": "e4m3", "scale": "block", "a_from": "bf16"},
        "cc": {"dtype": "bf16", "gate": "halves", "groups": 8, "top_k": 2, "k": 512},
        "dd": {"dtype": "bf16", "b_dtype": "e2m1", "group_size": 16, "k": 1024},
    }
    for kernel_id, fields in kinds.items():
        put(api, kernel_id, 1.1, **fields)
        add_job(api, kernel_id, **fields)
    with api.database.transaction() as session:
        session.execute(update(KernelRow).filter_by(id="cc").values(intrinsic="mma_m16n8k16_bf16_bf16_f32"))
    api.http.post("/v1/models", json={"name": "m", "layers": [{"name": "v_proj", "job_id": "256b"}]})
    expected = {
        "123456aa": ["int4", "UINT4", "half", "123456", "zero_point", "group_size=32", "fp16 scale=none"],
        "256b": ["fp8", "block", "scale=block", "a_from", "v_proj", "256b"],
        "cc": ["mma m16n8k16", "gate", "halves", "top_k=2", "groups=8 bfloat16", "zero_point=false 512"],
        "dd": ["fp4", "NVFP4", "e2m1"],
    }
    for kernel_id, searches in expected.items():
        for q in searches:
            assert listed(api, q=q) == [kernel_id], q
            assert api.http.get("/functions", params={"q": q}).text.count('class="name"') == 1, q
    assert listed(api, q="top_k=3") == listed(api, q="mxfp4") == []
    assert listed(api, q="256") == ["256b", "123456aa"]


@on_sqlite
def test_the_forms_and_the_reference_have_every_field_and_choice_of_a_workload(api):
    submit, upload, reference = (api.http.get(path).text for path in ("/submit", "/submit/file", "/docs"))
    for name, schema in Workload.model_json_schema()["properties"].items():
        assert f"<dt><code>{name}</code>" in reference.partition('id="fields"')[2].partition("</section>")[0]
        choices = {choice for kind in schema.get("anyOf", [schema]) for choice in kind.get("enum", ())}
        for page in (submit, upload) if name not in "nk" else (submit,):
            field = re.search(f'id="{name}" name=.*?<small', page, re.S)[0]
            assert set(re.findall(r"<option[^>]*>(\w+)<", field)) - {"automatic", "true", "false"} == choices, name


@on_sqlite
def test_a_baseline_that_is_not_cublaslt_is_never_called_that(api):
    own = {"baseline": "our plain kernel and an epilogue kernel"}
    put(api, "aa", 0.5, raced=own, m=1)
    put(api, "bb", 1.5, raced=own, m=2)
    model = add_model(api, {"up": (1, {"m": [1, 2]})})
    job = api.http.get("/v1/jobs").json()["items"][0]["id"]
    for path in (model, function_page(), "/functions", "/jobs", f"/jobs/{job}", "/kernels", "/kernels/aa"):
        assert "cuBLASLt" not in api.http.get(path).text, path
    overview = text(api.http.get("/"))
    assert f"▼ 0.50× {own['baseline']} is faster" in overview
    assert f"▲ 1.50× over {own['baseline']}" in overview


def test_a_model_s_time_weighs_each_layer_by_its_calls_and_estimates_none(api):
    put(api, "q1", 2.0, m=1)
    put(api, "q2", 2.0, m=2)
    put(api, "head1", 0.5, m=1, n=128)
    put(api, "elsewhere", 9.0, H200, m=2, n=128)
    both = {"m": [1, 2]}
    model = add_model(api, {"q": (32, both), "k": (32, both), "head": (1, both | {"n": 128})}, gpu=H100)
    one, two, three = (text(api.http.get(model, params={"tokens": tokens})) for tokens in (1, 2, 3))
    assert "speedup over cuBLASLt ▲ 1.98× these kernels 650.0 µs cuBLASLt 1.28 ms The sum" in one
    assert "▲ 2.00× these kernels 640.0 µs cuBLASLt 1.28 ms This counts 2 of 3 layers" in two
    assert "No kernel that serves was raced at this M for head." in two
    assert "No layer has a time at exactly this M" in three
    experts = add_model(api, {"q": (32, both), "expert_up": (None, both | {"n": 128})}, gpu=H100)
    assert re.search("▲ 2.00× .* counts 1 of 2 layers. The work of expert_up does not", text(api.http.get(experts)))
    assert "still needs kernels for head" in text(api.http.get(f"{model}/bundle.tar.gz"), 409)


def test_a_models_page_and_its_bundle_choose_the_same_kernels(api):
    put(api, "displaced", 9.0, best=False, m=1)
    put(api, "best", 1.5, m=1)
    put(api, "displaced-later", 9.0, best=False, m=1)
    put(api, "revoked", 9.0, m=2)
    put(api, "busy", 9.0, best=False, raced={"contended": True}, m=2)
    put(api, "runner-up", 1.2, best=False, m=2)
    put(api, "draft", m=2)
    put(api, "elsewhere", 9.0, H200, m=2)
    for kernel_id, contended in (("busy-filler", True), ("filler", False)):
        put(api, kernel_id, 1.1, best=False, raced={"contended": contended}, m=3)
    api.http.post("/v1/kernels/revoked/revoke", json={"reason": "wrong"})
    spec = Spec.parse(SMALL | {"m": [1, 2, 3]})
    function_id = spec.workloads[0].function_id
    with api.database.transaction() as session:
        stock = Inventory(session, [function_id])
        for place, pins in product(stock.places(), ([], ["mma"], SLOW)):
            quick = stock.serving(place, {function_id: spec.fields()}, pins)[function_id]
            exact = places.serving(session, spec.workloads, place, pins).values()
            assert {m: kernel.id for m, kernel in quick.items()} == {kernel.workload.m: kernel.id for kernel in exact}
            if place.gpu == H100 and not pins:
                assert [quick[m].id for m in (1, 2, 3)] == ["best", "runner-up", "filler"]


def test_a_list_marks_a_model_whose_layers_were_tuned_on_different_gpus(api):
    put(api, "up", 1.5)
    put(api, "down", 1.5, H200, n=128)
    add_model(api, {"up": (1, {}), "down": (1, {"n": 128})}, name="mixed", left_out=["head"])
    add_model(api, {"up": (1, {})}, name="whole", gpu=H100)
    assert re.search("whole .* tuned mixed .* 1 layer unserved 1 left out", text(api.http.get("/models")))


@on_sqlite
def test_a_model_that_wins_at_one_number_of_tokens_shows_where_it_loses(api):
    put(api, "q1", 2.0, m=1)
    put(api, "q2", 0.5, m=2)
    both = {"m": [1, 2]}
    response = api.http.get(add_model(api, {"q": (32, both), "expert_up": (None, both | {"n": 128})}, gpu=H100))
    assert re.search("▲ 2.00× .* Tokens ▼ where the baseline is faster 1 2 ▼ .* Speedup against tokens", text(response))
    assert "the counted layers" in response.text


@on_sqlite
def test_a_model_says_that_its_search_was_pinned(api):
    assert "sm_90 · only *dp4a* ·" in text(api.http.get(add_model(api, {"q": (1, {})}, intrinsics=SLOW)))


@on_sqlite
def test_the_kernels_of_a_large_model_are_found_without_reading_all_others(api):
    sent = []
    with api.database.reading() as connection:
        event.listen(connection, "before_cursor_execute", lambda _, __, *statement: sent.append(statement[:2]))
        best.candidates(connection, list(map(str, range(500))))
        plan = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {sent[0][0]}", sent[0][1]).all()
    assert "SEARCH kernels USING INDEX ix_kernels_workload_id" in plan[0].detail


@on_sqlite
def test_the_kernels_of_one_function_are_found_without_reading_all_others(api):
    sent, workload = [], Workload.parse(SMALL)
    with api.database.transaction() as session:
        connection = session.connection()
        event.listen(connection, "before_cursor_execute", lambda _, __, *statement: sent.append(statement[:2]))
        store.of_function(session, workload, "sm_90")
        results.history(session, workload.function_id, "sm_90", H100, 50)
        for statement, values in sent[:2]:
            assert (
                "(function_id=?"
                in connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", values).all()[0].detail
            )


def test_the_same_layers_are_one_model_and_bad_ones_are_refused(api):
    layers = {"q": (2, {})}
    assert add_model(api, layers) == add_model(api, layers, trials=5) != add_model(api, layers, name="other")
    layer = {"name": "q", "job_id": api.submit().json()["id"]}
    odd = [([layer | {"name": name}], 422) for name in ("q ", " ", "q\N{ZERO WIDTH SPACE}")]
    for sent, status in [([layer, layer], 422), ([layer | {"job_id": "none"}], 404), ([], 422), *odd]:
        assert api.http.post("/v1/models", json={"name": "m", "layers": sent}).status_code == status
    for scope, status in [("read", 403), ("tune", 200)]:
        sent = api.http.post("/v1/models", json={"name": "m", "layers": [layer]}, headers=api.token(scope))
        assert sent.status_code == status
