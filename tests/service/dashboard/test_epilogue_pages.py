"""An epilogue in the forms and on the pages, in a browser."""

import re

from browser import choose_file, fill, follow, open_jobs, press, says
from in_process import on_sqlite
from playwright.sync_api import expect

from gemmsmith.service.store.tables import JobRow

pytestmark = on_sqlite

TYPED = "h = acc * gain + residual[m,n]\nd[m,n] = h; squares[m] = row_sum(h*h)"
SHOWN = "d[m, n] = acc * gain + residual[m, n]\nsquares[m] = row_sum(d * d)"


def points_at(page, message, line, place):
    expect(page.locator("#epilogue[aria-invalid=true]")).to_have_accessible_description(re.compile(message))
    expect(page.locator("#epilogue-note .place")).to_have_text(line)
    expect(page.locator("#epilogue-note mark")).to_have_text(place)


def test_a_mistake_is_pointed_at_as_it_is_typed_and_when_it_is_sent(api, visit):
    page = visit("/submit?arch=sm_90", 422)
    page.get_by_text("Epilogue", exact=True).click()
    fill(page, epilogue="\n  t = acc\n  d[m, n] = t + rleu(t)")
    points_at(page, r"line 3, column 17.*did you mean relu", "d[m, n] = t + rleu(t)", "r")
    expect(page.locator("#epilogue")).to_be_focused()

    fill(page, epilogue="d[m, n] = rotate_half(acc, 128) * gain + cos[m, n % 128]")
    says(page, "#epilogue-note", "^A call takes the array cos, the number gain, and gives d$")
    expect(page.locator("#epilogue[aria-invalid]")).to_have_count(0)
    fill(page, m=8, n=64, k=64)
    says(page, "#epilogue-note", "should divide n, which is 64")

    fill(page, epilogue=(markup := "\nd[m, n] = acc </textarea><img src=x onerror=alert(1)>"))
    press(page, "Tune")
    expect(page).to_have_url(re.compile("/submit$"))
    points_at(page, "line 2, column 16", markup, "/")
    expect(page.locator("#epilogue")).to_have_value(markup)
    assert api.count(JobRow) == 0
    fill(page, epilogue="")
    says(page, "#epilogue-note", "^Your own formula")


def test_its_job_function_and_kernel_show_it_with_its_arguments(api, visit):
    page = visit("/submit?m=8&n=64&k=256&dtype=s8&out_dtype=f16&name=down&arch=sm_90&trials=1")
    page.get_by_text("Epilogue", exact=True).click()
    fill(page, epilogue=TYPED)
    press(page, "Tune")
    expect(page.locator("#formula code")).to_have_text(SHOWN)
    kernel_id = api.run(open_jobs(api)[0]["id"])["kernel_id"]

    visit(f"/kernels/{kernel_id}").set_viewport_size({"width": 320, "height": 640})
    assert page.locator("#formula code").inner_text() == SHOWN
    says(page, ".sentences", "The epilogue takes them along each row.* small launch, join_rows")
    says(page, "main", "Launches gemm, join_rows at M = 8")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320

    follow(page, "its function, at every M")
    assert page.locator("#formula code").inner_text() == SHOWN
    says(page, "#arguments", r"residual float16 \[8, 64\] .* squares float32 \[8\] · .* output gain a number")
    for called in ("gemm", "operator"):
        says(page, "#use", rf"d, squares = {called}\(a, b, residual=residual, gain=gain\)")
    says(page, "#use", '{"residual", in_residual}, {"squares", out_squares}.*{"gain", in_gain}')
    follow(page, "Tune more")
    expect(page.locator("#epilogue")).to_have_value(SHOWN)
    says(visit("/functions?q=row_sum"), ".rows", r"down .* epilogue=d\[m, n\] = acc \* gain .* …")


def test_a_file_brings_its_epilogues_and_the_form_can_replace_them(visit):
    page = visit("/submit/file?arch=sm_90")
    choose_file(page, "a.csv", f'm;n;k;epilogue\r\n8;64;64;"{TYPED}"\r\n')
    says(page, "#previewed", r"epilogue=d\[m, n\] = acc \* gain")
    page.get_by_text("Quantised types").click()
    fill(page, epilogue="d[m, n] = acc ** 2")
    points_at(page, r"there is no \*\*", "d[m, n] = acc ** 2", "a")
    expect(page.get_by_role("button", name="Tune them all")).to_be_disabled()
    fill(page, epilogue="d[m,n]=-acc")
    says(page, "#previewed", r"epilogue=d\[m, n\] = -acc")
