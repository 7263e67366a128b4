"""Nothing is read in part: what an older reader would misread has a higher format, and what is unknown is refused."""

import json
from typing import Literal

import httpx
import pytest
from c_api import kernel_of
from releases import FIRST
from sqlalchemy import select

from gemmsmith import Client, GemmsmithError, InvalidInput, load
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.client.lock import Lock
from gemmsmith.service.kernels import manifests
from gemmsmith.service.store.tables import KernelRow
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.index import CHECKSUMS, INDEX, Index, write_checksums
from gemmsmith.tuner.bundle.write import write_folder
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.manifest import versions as formats
from gemmsmith.tuner.manifest.format import Formula
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.manifest.versions import FORMAT, format_of
from gemmsmith.tuner.workload.fields import Workload

UNKNOWN = [{"twist": "left"}, {"activation": "twisted"}, {"b_dtype": "e0m0"}]


class Later(Workload):
    """As a later release might have it."""

    twist: Literal["none", "left"] = "none"


def later_kernel(**fields):
    manifest = kernel_of("fused").manifest
    return build(Later.parse(manifest.workload.fields() | fields), ARCHS[manifest.arch], manifest.schedule)


def test_all_that_the_release_could_express_stays_in_its_format():
    rows = FIRST.json("identities")
    assert format_of(*(Later.parse(row["fields"]) for row in rows)) == 1


@pytest.mark.parametrize("change", UNKNOWN[:2])
def test_a_later_field_or_choice_raises_the_format(change):
    plain = Later.parse({"m": 8, "n": 8, "k": 8})
    assert format_of(plain, plain.replace(**change)) == 2


@pytest.mark.parametrize(("twist", "expected"), [("none", 1), ("left", 2)])
def test_manifests_and_bundles_take_the_format_of_their_workloads(twist, expected):
    kernel = later_kernel(twist=twist)
    files = bundle_files({"plain": [Entry(kernel_of("columns"), 9)], "later": [Entry(kernel, 9)]})
    assert json.loads(files[f"kernels/{kernel.manifest.id}.json"])["format"] == expected
    assert json.loads(files[INDEX])["format"] == expected


def test_a_manifest_leaves_out_a_later_field_at_its_default(monkeypatch):
    assert kernel_of("fused").manifest.model_dump()["workload"]["zero_point"] is False
    monkeypatch.setattr(formats, "_FIRST_FIELDS", formats._FIRST_FIELDS - {"zero_point"})
    assert "zero_point" not in kernel_of("fused").manifest.model_dump()["workload"]
    assert kernel_of("w4").manifest.model_dump()["workload"]["zero_point"] is True


def test_a_lock_of_a_higher_format_describes_its_bundle():
    lock = Lock.read(FIRST.folder / "sqlite/gemmsmith.lock").model_copy(update={"format": 2})
    lines = {name: function.model_dump()["dispatch"] for name, function in lock.functions.items()}
    assert lock.describes(Index(format=2, prefix=lock.prefix, functions=lines))


@pytest.mark.parametrize("unknown", UNKNOWN)
def test_a_bundle_or_lock_with_an_unknown_workload_is_refused(unknown, tmp_path):
    kernel = kernel_of("fused")
    files, path = bundle_files({"f": [Entry(kernel, 9)]}), f"kernels/{kernel.manifest.id}.json"
    manifest = json.loads(files[path])
    del files[CHECKSUMS]
    files[path] = json.dumps(manifest | {"workload": manifest["workload"] | unknown}).encode()
    write_folder(files | {CHECKSUMS: write_checksums(files)}, tmp_path)
    with pytest.raises(InvalidInput, match=f"{next(iter(unknown))}.*upgrade"):
        load(tmp_path)

    lock = json.loads((FIRST.folder / "sqlite/gemmsmith.lock").read_text())
    lock["functions"]["plain"]["workload"] |= unknown
    (tmp_path / "lock").write_text(json.dumps(lock))
    with pytest.raises(InvalidInput, match=f"{next(iter(unknown))}.*upgrade"):
        Lock.read(tmp_path / "lock")


@pytest.mark.parametrize("change", [{"format": FORMAT + 1, "paths": "other"}, {"workload": UNKNOWN[0]}])
def test_a_client_refuses_a_newer_manifest(change):
    answer = kernel_of("fused").manifest.model_dump(mode="json") | change
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=answer))
    with Client("http://localhost", transport=transport) as client, pytest.raises(GemmsmithError, match="upgrade"):
        client.manifest(answer["id"])


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
def test_a_server_refuses_a_stored_kernel_with_an_unknown_field(api):
    kernel_id = api.tune(draft=True)["kernel_id"]
    with api.database.transaction() as session:
        row = session.scalar(select(KernelRow))
        row.manifest = row.manifest | {"workload": row.manifest["workload"] | UNKNOWN[0]}
        row.manifest_sha256 = manifests.hash_of(row.manifest)
    bundle = {"kernels": [{"name": "f", "id": kernel_id}]}
    for response in (api.http.get(f"/v1/kernels/{kernel_id}"), api.http.post("/v1/bundles", json=bundle)):
        assert response.status_code == 500
        assert "'twist' is from a newer gemmsmith" in response.json()["detail"]


def test_arithmetic_keeps_a_formulas_cap_or_refuses():
    capped, constant = Formula(constant=1, terms=((3, 8),), cap=10), Formula(constant=5, cap=4)
    for m in (0, 1, 17, 1000):
        assert (capped * 7)(m) == capped(m) * 7
        assert (capped + constant)(m) == (constant + capped)(m) == capped(m) + 4
    with pytest.raises(ValueError, match="cap"):
        capped + Formula(terms=((1, 1),))
    with pytest.raises(ValueError, match="never falls"):
        capped * -1
