"""/v1/models"""

from fastapi import APIRouter

from gemmsmith.service.http.web import Db
from gemmsmith.service.models import store
from gemmsmith.service.models.schemas import Model, ModelRequest

router = APIRouter(prefix="/v1/models", tags=["models"])


@router.post("")
def add_model(body: ModelRequest, database: Db) -> Model:
    """Gives jobs a page in the dashboard, as the layers of one model. Never starts a job."""
    with database.transaction() as session:
        return store.record(session, body)
