"""Manifests as the database holds them: without their figures, and each with the hash of its text."""

import json

from pydantic import ValidationError
from sqlalchemy import Text, cast

from gemmsmith.service.errors import ServiceError
from gemmsmith.service.store.tables import Json, KernelRow
from gemmsmith.tuner.bundle.index import sha256
from gemmsmith.tuner.manifest.format import Manifest

TIMING = ("gpu", "time_us", "baseline_us", "speedup")
FIGURES = {"status", "stale", *TIMING, "measurement", "notes"}  # the fields that can change after compilation

TEXT = cast(KernelRow.manifest, Text)
# A kernel whose manifest could not be made again is revoked, and has no hash. Nothing lists it.
NOT_LOST = KernelRow.manifest_sha256.is_not(None) | KernelRow.revoked_at.is_(None)


class DamagedManifest(ServiceError):
    def __init__(self, kernel_id: str) -> None:
        remedy = "try again, and if it could not be mended, tune again or restore a backup"
        super().__init__(500, f"the manifest of {kernel_id} is damaged in the store; {remedy}")
        self.kernel_id = kernel_id


def columns(stored: Json) -> Json:
    """The two that are always written together."""
    return {"manifest": stored, "manifest_sha256": hash_of(stored)}


def without_figures(manifest: Manifest) -> Json:
    return manifest.model_dump(mode="json", exclude=FIGURES)


def hash_of(stored: Json | str) -> str:
    """Of the column's text, which is what `json.dumps` gives on both databases."""
    return sha256((stored if isinstance(stored, str) else json.dumps(stored)).encode())


def check(kernel_id: str, stored: Json | str, expected_sha256: str | None) -> None:
    if hash_of(stored) != expected_sha256:
        raise DamagedManifest(kernel_id)


def parse(kernel_id: str, stored: Json | str) -> Manifest:
    try:
        return Manifest.model_validate_json(stored) if isinstance(stored, str) else Manifest.model_validate(stored)
    except ValidationError:
        raise DamagedManifest(kernel_id) from None
