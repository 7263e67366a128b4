"""The field `epilogue` through REST, the store, files and commands."""

import csv
import io
import json
import shlex

import pytest
from commands import command  # noqa: F401
from dashboard_store import add_job, put
from in_process import SMALL, on_sqlite, problem
from typer.testing import CliRunner

import gemmsmith
from gemmsmith.models.rows import Options
from gemmsmith.service.cli import app
from gemmsmith.service.imports import workload_csv
from gemmsmith.service.imports.files import read_file
from gemmsmith.tuner.epilogue.language import MAX_LENGTH

TYPED = 'h = clamp(acc,\n  0, 6) + residual[m,n]  # 1, 2, 3; it\'s "h"\nd[m,n] = h; squares[m] = row_sum(h*h)'
CANONICAL = "d[m, n] = clamp(acc, 0, 6) + residual[m, n]; squares[m] = row_sum(d * d)"
PLAIN = SMALL | {"m": 8, "out_dtype": "f16"}
WRITTEN = PLAIN | {"epilogue": TYPED}


def test_a_job_is_joined_tuned_found_and_bundled_in_any_spelling(api, tmp_path):
    first, second = (api.submit(PLAIN | {"epilogue": text}).json() for text in (TYPED, CANONICAL))
    assert (second["id"], first["workload"]["epilogue"]) == (first["id"], CANONICAL)
    job = api.run(first["id"])
    manifest = api.best(WRITTEN).json()
    assert (manifest["id"], manifest["workload"]["epilogue"]) == (job["kernel_id"], CANONICAL)
    assert api.best(PLAIN).status_code == api.best(PLAIN | {"epilogue": "d[m, n] = acc"}).status_code == 404

    made = api.http.post("/v1/bundles", json={"workloads": [WRITTEN | {"name": "down"}], "arch": ["sm_90"]}).json()
    (tmp_path / "bundle.tar.gz").write_bytes(api.http.get(made["url"]).content)
    assert (
        gemmsmith.load(tmp_path / "bundle.tar.gz")["down"].dispatch[0]["manifest"]["workload"] == manifest["workload"]
    )


def test_the_longest_is_stored_found_by_its_names_and_exported(api):
    names = [f"Gamma{'a' * 26}{digit}" for digit in range(7)]
    outputs = (f"y{index}[m, n] = acc" + "".join(f" + {name}[n]" for name in (*names, *names[:3])) for index in "1234")
    longest = "; ".join(["d[m, n] = acc", *(output.replace("acc", f"acc * {output[1]}") for output in outputs)])
    assert len(longest) > 0.8 * MAX_LENGTH
    for kernel_id, fields in {"aa": WRITTEN, "bb": PLAIN | {"epilogue": longest}, "cc": PLAIN}.items():
        put(api, kernel_id, 1.1, **fields)
        add_job(api, kernel_id, **fields)

    def exported(q):
        rows = csv.DictReader(io.StringIO(api.http.get("/kernels.csv", params={"q": q}).text))
        return {row["id"]: row["epilogue"] for row in rows}

    assert exported("epilogue") == {"aa": CANONICAL, "bb": longest}
    assert exported("cc") == {"cc": ""}
    for q, found in {"residual": ["aa"], "ROW_SUM": ["aa"], names[2]: ["bb"], "resid": [], "row_.*": []}.items():
        assert list(exported(q)) == found, q
    assert api.best(PLAIN | {"epilogue": longest}).json()["id"] == "bb"


@on_sqlite
def test_every_route_names_the_place_of_a_mistake(api):
    wrong = PLAIN | {"epilogue": "t = acc\nd[m, n] = rleu(t)"}
    for response in (
        api.submit(wrong),
        api.best(wrong),
        api.http.get("/v1/intrinsics", params=wrong),
        api.http.post("/v1/bundles", json={"workloads": [wrong], "arch": ["sm_90"]}),
        api.http.post("/v1/imports", content="m,n,k\n1,64,64\n", params={"epilogue": wrong["epilogue"]}),
    ):
        refusal = problem(response, 422)
        assert refusal["field"] == "epilogue" and "line 2, column 11, at 'rleu(t)'" in refusal["detail"]
    fp8 = api.submit(PLAIN | {"epilogue": "d[m, n]: e4m3 = acc"}, arch="sm_80", draft=True)
    assert "FP8 arrays need sm_89" in problem(fp8, 422)["detail"]


@on_sqlite
def test_the_openapi_document_describes_it(api):
    document = api.http.get("/openapi.json").json()
    query = {parameter["name"]: parameter for parameter in document["paths"]["/v1/kernels/best"]["get"]["parameters"]}
    for described in (query["epilogue"], document["components"]["schemas"]["Workload"]["properties"]["epilogue"]):
        assert "at most 2000 characters" in described["description"]


@on_sqlite
def test_commands_tune_lock_and_fetch_it(api, command, tmp_path):  # noqa: F811
    options = f"--dtype s8 --out-dtype f16 --epilogue {shlex.quote(TYPED)}"
    tuned = json.loads(command(f"tune 8x64x256 {options} --arch sm_90 --draft --json").stdout)
    assert (tuned["status"], tuned["workload"]["epilogue"]) == ("draft", CANONICAL)

    (tmp_path / "layers.csv").write_text("name,m,n,k\ndown,8,64,256\n")
    command(f"lock layers.csv {options} --arch sm_90 --draft")
    locked = (tmp_path / "gemmsmith.lock").read_text()
    assert json.loads(locked)["functions"]["down"]["workload"]["epilogue"] == CANONICAL
    assert "residual[m,n]" in command("lock layers.csv --draft").stderr  # as the lock remembers it
    assert (tmp_path / "gemmsmith.lock").read_text() == locked
    command(f"lock layers.csv --dtype s8 --out-dtype f16 --epilogue '{CANONICAL}' --check")

    command("fetch --out kernels")
    assert gemmsmith.load(tmp_path / "kernels")["down"].dispatch[0]["manifest"]["id"] == tuned["id"]
    header = " ".join((tmp_path / "kernels/gemmsmith.h").read_text().replace("\n *", "").split())
    assert "Its table of tensors has residual, squares." in header
    (tmp_path / "gemmsmith.lock").write_text(locked.replace("clamp(acc, 0, 6) +", "clamp(acc, 0, 7) +"))
    with pytest.raises(gemmsmith.GemmsmithError, match="its pins are not those of its bundle"):
        command("fetch --out kernels")


def test_the_commands_that_need_no_store_take_it(tmp_path):
    (tmp_path / "layers.csv").write_text("name,m,n,k\ndown,8,64,256\n")
    printed = CliRunner().invoke(app, ["import", str(tmp_path / "layers.csv"), "--epilogue", TYPED]).stdout
    assert printed == f'name,m,n,k,dtype,epilogue\ndown,8,64,256,f16,"{CANONICAL}"\n'
    fp8 = ["intrinsics", "8x64x256", "--arch", "sm_80", "--epilogue", "d[m, n]: e4m3 = acc"]
    assert "FP8 arrays need sm_89" in CliRunner().invoke(app, fp8).output


def saved(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def imported(text):
    return read_file(text.encode("utf-8-sig"), Options({}))


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("order", [1, -1])
def test_a_cell_may_have_commas_semicolons_line_breaks_and_comments(delimiter, quoting, order):
    rows = [["name", "m", "n", "k", "epilogue"], ["down", 8, 64, 256, f"# a residual\n{TYPED}"], ["up", 8, 64, 32, ""]]
    file = imported(saved((row[::order] for row in rows), delimiter=delimiter, quoting=quoting))
    assert ([spec.workloads[0].epilogue for spec in file.specs], file.left_out) == ([CANONICAL, None], [])
    assert imported(workload_csv.write(file.specs)).specs == file.specs
    assert imported(json.dumps(workload_csv.flat(file.specs))).specs == file.specs


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("m,n,k,epilogue\n8,64,64,d[m, n] = acc\n", "line 2: row: has 'n] = acc' under no heading; quote a cell"),
        ("m;n;k;epilogue;notes\n8;64;64;d[m, n] = acc; s[m] = row_sum(d)\n", "line 2: epilogue: seems to go on under"),
        ("m;n;k;epilogue;name\n8;64;64;d[m, n] = acc + x[n]; x: f32\n", "line 2: epilogue: seems to go on under name"),
        ('m,n,k,epilogue\n8,64,64,"d[m, n] = acc\n16,64,64,\n', "line 2: row: has a cell that runs over several lines"),
        ('m,n,k,epilogue\n8,64,64,"t = acc\nd[m, n] = t"\n8,64,64,"\nd = acc"\n', "line 4: epilogue: line 1, column 1"),
    ],
)
def test_a_cell_that_was_written_wrongly_is_named(text, reason):
    (found,) = imported(text).reasons
    assert found.startswith(reason)


def test_a_row_with_an_epilogue_can_be_commented_out():
    file = imported('name,m,n,k,epilogue\n#down,8,64,64,"t = acc\nd[m, n] = t"\nup,8,64,64,\n')
    assert ([spec.name for spec in file.specs], file.left_out) == (["up"], [])
