"""The API reference, drawn from the OpenAPI document so that it needs no script from elsewhere."""

from fastapi import APIRouter, Request, Response

from gemmsmith.service.dashboard.pages import PageRoute, render
from gemmsmith.service.glossary import workload_fields

router = APIRouter(route_class=PageRoute)


@router.get("/docs")
def reference_page(request: Request) -> Response:
    return render(request, "reference.html", api=request.app.openapi(), fields=workload_fields().values())
