"""Nothing is read in part: what an earlier release stored opens as it was, and what is unknown is refused."""

import json

import httpx
import pytest
from c_api import kernel_of
from pydantic import ValidationError
from releases import FIRST, RELEASES
from sqlalchemy import select

from gemmsmith import Client, GemmsmithError, InvalidInput, load
from gemmsmith.service.client.lock import Lock
from gemmsmith.service.kernels import manifests
from gemmsmith.service.store.tables import KernelRow
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.index import CHECKSUMS, INDEX, Index, write_checksums
from gemmsmith.tuner.bundle.verify import kernels_in, read_bundle
from gemmsmith.tuner.bundle.write import write_folder
from gemmsmith.tuner.manifest.format import Formula, Manifest
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.manifest.versions import FORMAT

UNKNOWN = [{"twist": "left"}, {"activation": "twisted"}, {"b_dtype": "e0m0"}]


def test_a_plain_kernel_and_its_bundle_have_the_newest_format():
    kernel = kernel_of("columns")
    assert kernel.manifest.format == json.loads(bundle_files({"f": [Entry(kernel, 9)]})[INDEX])["format"] == FORMAT


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_a_stored_manifest_keeps_its_format_and_the_text_of_its_workload_and_schedule(release):
    files = read_bundle(release.bundle)
    for kernel_id, kernel in kernels_in("release", files).items():
        stored, written = json.loads(files[f"kernels/{kernel_id}.json"]), kernel.manifest.model_dump(mode="json")
        assert (written["format"], json.dumps(written["workload"])) == (
            stored["format"],
            json.dumps(stored["workload"]),
        )
        added = {"elastic": False} if release is FIRST else {}  # which the second release wrote in every manifest
        assert json.dumps(written["schedule"]) == json.dumps(stored["schedule"] | added)


@pytest.mark.parametrize(("of_lock", "of_bundle"), [(1, 1), (1, 2), (2, 1)])
def test_a_lock_describes_its_bundle_whichever_releases_wrote_them(of_lock, of_bundle):
    lock = Lock.read(FIRST.folder / "sqlite/gemmsmith.lock").model_copy(update={"format": of_lock})
    lines = {name: function.model_dump()["dispatch"] for name, function in lock.functions.items()}
    assert lock.describes(Index(format=of_bundle, prefix=lock.prefix, functions=lines))
    assert not lock.describes(Index(format=of_bundle, prefix="other", functions=lines))


def test_text_in_the_place_of_a_number_is_damage_and_not_a_newer_workload():
    stored = kernel_of("fused").manifest.model_dump(mode="json")
    with pytest.raises(ValidationError, match="groups"):
        Manifest.model_validate(stored | {"workload": stored["workload"] | {"groups": "x"}})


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
