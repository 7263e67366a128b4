"""What becomes of the damage that a request has met, whether it came to the API or to a page."""

from gemmsmith.service.kernels.manifests import DamagedManifest
from gemmsmith.service.kernels.repair import repair
from gemmsmith.service.store.blobs import Damaged
from gemmsmith.service.store.database import Database
from gemmsmith.service.workers.recheck_state import DatabaseRecheckState

ERRORS = Damaged, DamagedManifest


def handle(database: Database, error: Exception) -> None:
    """A manifest is mended if it can be. The kernels that need a lost manifest or blob make way for new ones."""
    match error:
        case Damaged():
            DatabaseRecheckState(database).retire(error.sha256)
        case DamagedManifest():
            repair(database, error.kernel_id)
