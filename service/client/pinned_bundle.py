"""A lock's bundle on the service: whether it is there, and whether its kernels are still in use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gemmsmith.service.bundles.schemas import Bundle
from gemmsmith.service.client.lock import Lock
from gemmsmith.service.console import errors
from gemmsmith.service.errors import ServiceError
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.manifest.faults import is_suspect
from gemmsmith.tuner.manifest.format import Manifest

if TYPE_CHECKING:
    from gemmsmith.service.client.rest import Client


class MissingKernel(GemmsmithError):
    def __init__(self, refusal: ServiceError) -> None:
        remedy = "`gemmsmith copy` brings it from another store, and `gemmsmith lock FILE --update` replaces it"
        super().__init__(f"the store lacks a kernel that the lock pins ({refusal}); {remedy}")


class LostBundle(GemmsmithError):
    """Its kernels are stored, but they no longer make the same bytes."""


def download(client: "Client", locked: Lock) -> bytes:
    try:
        return client.blob(locked.sha256)
    except ServiceError as error:
        if error.status != 404:
            raise
    return client.blob(restore(client, locked).sha256)


def restore(client: "Client", locked: Lock) -> Bundle:
    """Has the service make it again from the pins if it is gone, as it may be after a backup was restored."""
    try:
        return client.bundle(kernels=list(_lines(locked)), prefix=locked.prefix, pinned=locked.sha256)
    except ServiceError as error:
        if error.status == 404:
            raise MissingKernel(error) from None
        if error.status == 409:
            raise LostBundle(str(error)) from None
        raise


def warn_if_temporary(bundle: Bundle) -> None:
    if bundle.temporary:
        remedy = "run `gemmsmith lock` with a token that has the scope tune"
        errors.print(f"The server will not keep this lock's bundle for good until you {remedy}.")


def revoked_pins(client: "Client", locked: Lock) -> Iterator[str]:
    """Says of each why it was revoked."""
    for name, manifest in _manifests(client, locked):
        if manifest.status == "revoked":
            yield f"{name} pins {manifest.id}. {manifest.notes[0]}"


def warn_of_unusable_pins(client: "Client", locked: Lock) -> None:
    """Those that `fetch` will refuse."""
    for name, manifest in _manifests(client, locked):
        if manifest.status == "revoked" or is_suspect(manifest):
            errors.print(f"{name} pins {manifest.id}, which `gemmsmith lock --update` replaces. {manifest.notes[0]}")


def _manifests(client: "Client", locked: Lock) -> Iterator[tuple[str, Manifest]]:
    """Each with its function's name. MissingKernel comes last, so that it hides no revocation."""
    names = {pin.kernel_id: name for name, function in locked.functions.items() for pin in function.dispatch}
    missing = None
    for kernel_id, name in names.items():
        try:
            yield name, client.manifest(kernel_id)
        except ServiceError as error:
            if error.status != 404:
                raise
            missing = MissingKernel(error)
    if missing:
        raise missing


def _lines(locked: Lock) -> Iterator[dict[str, Any]]:
    for name, function in locked.functions.items():
        above: dict[str, int] = {}  # the limit of each architecture's line before
        for pin in function.dispatch:
            served = range(above.get(pin.arch, 0) + 1, pin.max_m + 1)
            spans = [span.model_dump() for span in function.spans if span.arch == pin.arch and span.min_m in served]
            above[pin.arch] = pin.max_m
            yield {"name": name, "id": pin.kernel_id, "max_m": pin.max_m, "spans": spans}
