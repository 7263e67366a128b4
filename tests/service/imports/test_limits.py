"""What keeps uploaded files from taking a server's memory, or its threads."""

import json
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event

import pytest
from in_process import on_sqlite, problem

from gemmsmith import InvalidInput
from gemmsmith.models.rows import Options, Row
from gemmsmith.service.imports import concurrency, files, profiler, specs, workload_json
from gemmsmith.service.imports.files import read_file

OWN_PAGE = {"Origin": "http://localhost"}


@on_sqlite
def test_uploads_take_turns_and_those_past_the_limit_are_told_to_come_back(api, monkeypatch):
    reading, finish, read_stream = [], Event(), files.read_stream

    def slow_read(*arguments, **options):
        reading.append(arguments)
        assert finish.wait(30)
        return read_stream(*arguments, **options)

    monkeypatch.setattr(files, "read_stream", slow_read)
    admitted = concurrency.MAX_READING + concurrency.MAX_WAITING
    with ThreadPoolExecutor(admitted + 1) as pool:
        uploads = [pool.submit(api.http.post, "/v1/imports", content="m,n,k\n8,8,8") for _ in range(admitted + 1)]
        try:
            refused = next(as_completed(uploads, 20)).result()
            assert problem(refused, 503) and refused.headers["Retry-After"]
            assert api.http.get("/v1/kernels").status_code == 200
            assert len(reading) <= concurrency.MAX_READING
        finally:
            finish.set()
    assert sum(upload.result().is_success for upload in uploads) == admitted


@pytest.mark.parametrize("m_of", [lambda line: 8, lambda line: line], ids=["equal", "rising"])
def test_the_rows_that_are_held_do_not_grow_with_the_file(m_of):
    short, long = ([Row(line, {"m": m_of(line), "n": 8, "k": 8}) for line in range(1, end)] for end in (2000, 8000))
    assert len(specs.gathered(short, {})) == len(specs.gathered(long, {}))


def test_each_line_of_a_repeated_bad_row_is_named():
    imported = read_file(b"m,n,k\n8,0,8\n8,8,8\n4,0,8\n8,0,8\n8,8,1e9\n8,8,1e9", Options())
    assert [row.line for row in imported.left_out] == [2, 4, 5, 6, 7]


def test_too_many_objects_shapes_or_columns_are_refused(monkeypatch):
    monkeypatch.setattr(workload_json, "MAX_OBJECTS", 2)
    monkeypatch.setattr(profiler, "MAX_SHAPES", 2)
    events = [{"ph": "X", "name": "aten::mm", "ts": m, "dur": 1, "args": {"Input Dims": [[m, 8]]}} for m in range(3)]
    for text, limit in {
        "[{},{},{}]": "2 JSON objects",
        json.dumps(events): "2 shapes",
        "m,n,k\n" + "8," * 501: "500 columns",
    }.items():
        with pytest.raises(InvalidInput, match=f"limit of {limit}"):
            read_file(text.encode(), Options())


@on_sqlite
def test_half_of_a_surrogate_pair_is_named_wherever_it_stands(api):
    half, row = "\ud800", {"m": 8, "n": 8, "k": 8}
    header = json.dumps({f"{half}.weight": {"dtype": "F16", "shape": [8, 8], "data_offsets": [0, 128]}}).encode()
    documents = [row | {half: 1}, row | {"name": half}, row | {"dtype": half}, row | {"m": [half]}]
    for data in [*(json.dumps(value).encode() for value in documents), len(header).to_bytes(8, "little") + header]:
        response = api.http.post("/v1/imports?m=8", content=data)
        page = api.http.post("/submit/file/preview", files={"file": data}, data={"m": "8"}, headers=OWN_PAGE)
        assert (response.status_code in (200, 422), page.status_code) == (True, 200), data
    (left_out,) = api.http.post("/v1/imports", content=json.dumps(documents[0])).json()["left_out"]
    assert left_out["reason"].startswith("\\ud800: is not a workload field")
