"""Manifests as the database holds them, which is with no hash."""

from pydantic import ValidationError

from gemmsmith.service.store.database import Corrupt
from gemmsmith.service.store.tables import Json
from gemmsmith.tuner.manifest.format import Manifest


def parse(kernel_id: str, stored: Json | str) -> Manifest:
    try:
        return Manifest.model_validate_json(stored) if isinstance(stored, str) else Manifest.model_validate(stored)
    except ValidationError:
        raise Corrupt(f"the manifest of {kernel_id} is malformed") from None
