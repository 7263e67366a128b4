"""The timings in a bundle's manifests, which a later race must not change: the bundle's hash would follow them."""

from sqlalchemy import null, select, update
from sqlalchemy.orm import Session

from gemmsmith.service.store.tables import KernelRow
from gemmsmith.tuner.manifest.faults import is_suspect
from gemmsmith.tuner.manifest.format import Manifest

_FIGURES = {"gpu", "time_us", "baseline_us", "speedup", "measurement"}


def frozen(session: Session, manifest: Manifest) -> Manifest:
    """With the figures that it had when it was first bundled. A draft has none, so it can still become verified.

    Of callers that race, the first to write wins. Call it in the order of ids, so that they cannot deadlock.
    """
    if manifest.status != "verified":
        return manifest
    stored = select(KernelRow.bundled_figures).filter_by(id=manifest.id)
    if not (figures := session.scalar(stored)):
        unset = update(KernelRow).filter_by(id=manifest.id).where(KernelRow.bundled_figures.is_(None))
        session.execute(unset.values(bundled_figures=manifest.model_dump(mode="json", include=_FIGURES)))
        figures = session.scalar(stored)
    bundled = Manifest.model_validate(manifest.model_dump(mode="json") | (figures or {}))
    if is_suspect(bundled) and not is_suspect(manifest):  # it has passed since, which `load` must be able to see
        session.execute(update(KernelRow).filter_by(id=manifest.id).values(bundled_figures=null()))
        return frozen(session, manifest)
    return bundled
