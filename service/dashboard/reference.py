"""The API reference, drawn from the OpenAPI document so that it needs no script from elsewhere."""

from fastapi import APIRouter, Request, Response

from gemmsmith.service.dashboard.glossary import workload_fields
from gemmsmith.service.dashboard.pages import PageRoute, render

router = APIRouter(route_class=PageRoute)


@router.get("/docs")
def reference_page(request: Request) -> Response:
    return render(request, "reference.html", api=request.app.openapi(), fields=workload_fields().values())
