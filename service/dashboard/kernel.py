"""The page of one kernel."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response

from gemmsmith.service.bundles.schemas import NamedKernel
from gemmsmith.service.dashboard import snippets
from gemmsmith.service.dashboard.anatomy import Anatomy
from gemmsmith.service.dashboard.downloads import Download, attachment
from gemmsmith.service.dashboard.pages import PAGE_SIZE, PageRoute, redirect, render
from gemmsmith.service.http import access
from gemmsmith.service.http.web import Db
from gemmsmith.service.jobs import queries
from gemmsmith.service.kernels import results, revocation, store
from gemmsmith.service.schemas import Revocation, Text
from gemmsmith.service.store import blobs
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX

router = APIRouter(prefix="/kernels/{kernel_id}", route_class=PageRoute)


@router.get("")
def kernel_page(request: Request, database: Db, kernel_id: Text, gpu: Text | None = None) -> Response:
    with database.transaction() as session:
        row = store.row_of(session, kernel_id)
        manifest = store.manifest_of(session, row, gpu)
        (result,) = results.load(session, [(manifest.id, manifest.gpu)])
        history, job_id = results.of_workload(session, row.workload_id, PAGE_SIZE), queries.origin_of(session, row)
    name = snippets.bundled_name(result.name, result.workload)
    return render(
        request,
        "kernel.html",
        row=row,
        manifest=manifest,
        result=result,
        anatomy=Anatomy(manifest),
        history=history,
        job_id=job_id,
        snippets=snippets.of(request, name, name, result.workload, name=name),
    )


@router.get("/source")
def source_page(request: Request, database: Db, kernel_id: Text) -> Response:
    with database.transaction() as session:
        source = blobs.get(session, store.row_of(session, kernel_id).source_sha256).decode()
    return render(request, "source.html", kernel_id=kernel_id, source=source)


@router.get("/download.{suffix}")
def download(database: Db, kernel_id: Text, suffix: Literal["cubin", "cu", "json"]) -> Response:
    with database.transaction() as session:
        store.mark_served(session, [kernel_id])
        kernel = store.load(session, store.manifest_of(session, store.row_of(session, kernel_id)))
    texts = {"cu": kernel.source, "json": kernel.manifest.model_dump_json(indent=2)}
    return attachment(texts.get(suffix, kernel.cubin), f"{kernel.manifest.id}.{suffix}")


@router.get("/bundle.tar.gz")
def download_bundle(database: Db, kernel_id: Text, name: Text, prefix: Text = DEFAULT_PREFIX) -> Response:
    with database.transaction() as session:
        return Download.of(session, [NamedKernel(name=name, id=kernel_id)], prefix).response()


@router.post("/revoke")
def revoke(request: Request, database: Db, kernel_id: Text, form: Annotated[Revocation, Form()]) -> Response:
    revocation.revoke(database, kernel_id, access.demand(request, "admin").name, form.reason)
    return redirect(request, f"/kernels/{kernel_id}")
