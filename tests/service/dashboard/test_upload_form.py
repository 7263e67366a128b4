"""The form that takes a file, in a browser."""

import json
import os
import re

from browser import LLAMA, choose_file, command, download, fill, follow, open_jobs, press, refresh, says
from in_process import H100, SMALL, on_sqlite
from playwright.sync_api import expect
from support import eventually

import gemmsmith
from gemmsmith.models import for_any, reader
from gemmsmith.service.store.tables import JobRow

pytestmark = on_sqlite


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


def test_an_empty_override_keeps_the_files_value_and_every_value_can_be_chosen(visit):
    page = visit("/submit/file?arch=sm_90")
    choose_file(page, "a.csv", "m,n,k,b_layout,bias\n1,64,64,row,true\n")
    says(page, "#previewed", "f16, b_layout=row, bias")
    page.get_by_text("Quantised types").click()
    assert set(page.locator("details option:checked").all_text_contents()) == {"the file's"}
    page.get_by_label("b_layout").select_option("col")
    page.get_by_label("bias").select_option("false")
    says(page, "#previewed", "1 × 64 × 64 f16 $")


def test_a_file_that_changed_on_disk_is_asked_for_again(visit, tmp_path):
    (path := tmp_path / "a.csv").write_text("m,n,k\n1,64,64\n")
    page = visit("/submit/file?arch=sm_90", "ERR_UPLOAD_FILE_CHANGED", "htmx:sendError")
    page.get_by_label("File", exact=True).set_input_files(path)
    says(page, "#previewed", "1 × 64 × 64")
    path.write_text("m,n,k\n1,128,64\n")
    os.utime(path, (0, 1000))
    press(page, "Preview")
    says(page, "#preview", "^a.csv has changed or moved since you chose it. Choose it again.$")
    expect(page.locator("#trouble")).to_be_hidden()
    page.get_by_label("File", exact=True).set_input_files(path)
    says(page, "#previewed", "1 × 128 × 64")


def test_the_preview_leaves_out_what_the_architecture_or_the_intrinsics_cannot_serve(api, visit):
    page = visit("/submit/file?arch=sm_80")
    choose_file(page, "a.csv", "name,m,n,k,dtype\nnew,1,64,64,e4m3\nold,1,64,64,f16\nint,1,64,64,s8\n")
    says(page, "#preview", "1 row left out new: arch: nothing on sm_80 .* 2 layers in 2 jobs")
    fill(page, intrinsics="dp4a")
    says(page, "#preview", "2 rows left out .* old: intrinsics: .* 1 layer in 1 job")
    press(page, "Tune them all")
    says(page, "#model", "1 layer in 1 job .* 2 left out")


def test_only_the_chosen_file_is_on_show_and_the_button_stays_where_it_is(visit):
    page, held = visit("/submit/file?arch=sm_90", 413, "Response Status Error"), []
    tune = page.get_by_role("button", name="Tune them all")
    place = tune.bounding_box()
    choose_file(page, "a.csv", "m,n,k\n1,64,64\n")
    expect(tune).to_be_enabled()

    page.route("**/preview", lambda route: held.append(route), times=1)
    choose_file(page, "b.csv", "m,n,k\n2,64,64\n")
    expect(page.get_by_role("status")).to_be_visible()
    expect(page.locator("#previewed")).to_have_count(0)
    expect(tune).to_be_disabled()
    eventually(lambda: page.title() and held)[0].fulfill(status=413, json={"detail": "body: is too large"})
    says(page, "#trouble", "is too large")
    says(page, "#preview", "^This was refused")
    expect(tune).to_be_disabled()
    assert tune.bounding_box() == place

    fill(page, m="1, x")
    expect(page.locator("#m[aria-invalid]")).to_be_visible()
    assert tune.bounding_box() == place


def test_back_and_reload_keep_what_was_typed(visit, tmp_path):
    (path := tmp_path / "a.csv").write_text("m,n,k\n1,64,64\n")
    fill(page := visit("/submit/file"), m="1, 16", model="mine")
    page.get_by_label("arch").select_option("sm_80")
    page.reload()
    page.get_by_label("File", exact=True).set_input_files(path)
    says(page, "#previewed", "{1, 16} × 64")
    press(page, "Tune them all")
    says(page, "#model", "mine .* sm_80")
    page.go_back()
    expect(page.get_by_label("model", exact=True)).to_have_value("mine")
    says(page, "#previewed", "{1, 16} × 64")


def test_a_quantisers_file_goes_beside_its_config_and_a_picture_is_called_one(visit):
    page = visit("/submit/file?m=16&arch=sm_90")
    choose_file(page, "table.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    says(page, "#file-note", "is a picture")
    quantiser = json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}})
    choose_file(page, "hf_quant_config.json", quantiser)
    says(page, "#file-note", "give the config.json too")
    choose_file(page, "config.json", json.dumps(LLAMA))
    choose_file(page, "hf_quant_config.json", "[]", field="Its quantiser's file")
    says(page, "#quantiser-note", "should be one JSON object")
    choose_file(page, "hf_quant_config.json", quantiser, field="Its quantiser's file")
    says(page, "#previewed", "q 12 16 × 256 × 256 f16 × e2m1")


def test_a_config_is_tuned_for_an_engine(api, visit, monkeypatch):
    monkeypatch.setitem(reader.ENGINES, "torch", for_any.needs)  # the real one takes seconds to build the model
    page = visit("/submit/file?m=16&arch=sm_90")
    page.get_by_label("for", exact=True).select_option("torch")
    choose_file(page, "config.json", json.dumps(LLAMA))
    press(page, "Tune them all")
    says(page, "#model", "8 layers .* for PyTorch")
