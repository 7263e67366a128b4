"""The calls of one function whose arrays differ in nothing but their number of rows, M."""

from collections.abc import Mapping

from gemmsmith.tuner.runtime.arrays import View
from gemmsmith.tuner.runtime.calls import REMEMBERED_FORMS, Calls, PackedForm
from gemmsmith.tuner.runtime.prepared import Run


class Series(dict[int, tuple[Run, int]]):
    """Gives a `Call`'s `run` and its missing bytes of workspace, by M. A call is checked once for each kernel and path.

    Whoever uses it sees to it that the arrays `with_m_rows` have M rows, and are otherwise like the `views`.
    """

    def __init__(self, calls: Calls, views: Mapping[str, View], packed: PackedForm) -> None:
        self._calls, self._views, self._packed = calls, views, packed
        self.with_m_rows = [name for name in calls.signatures(views).with_m_rows if name in views]
        self._runs: dict[object, Run] = {}

    def __missing__(self, m: int) -> tuple[Run, int]:
        launcher = self._calls.launcher(self._views["a"].device, m)
        scratch = launcher.manifest.workspace_bytes(m) if m else 0
        if (key := (launcher, m and id(launcher.manifest.path(m)), not scratch)) not in self._runs:
            views = dict(self._views)
            for name in self.with_m_rows:
                views[name] = views[name]._replace(shape=(m, *views[name].shape[1:]))
            self._runs[key] = self._calls.prepared(views, self._packed).run
        if len(self) >= REMEMBERED_FORMS:
            self.clear()
        self[m] = found = self._runs[key], scratch
        return found


def series_of(calls: Calls, views: Mapping[str, View], packed: PackedForm) -> Series | None:
    """That of a call which has passed its checks. There is none if another M could make such arrays wrong."""
    signatures = calls.signatures(views)
    if not signatures.only_rows_vary or "a" not in signatures.with_m_rows or "workspace" in views:
        return None
    series, signature = Series(calls, views, packed), signatures.at(views["a"].shape[0], views)
    # The checks overlook the strides of a single row, and some dimensions of 1.
    given = ((views[name], signature[name]) for name in series.with_m_rows)
    return series if all((view.shape, view.strides) == (own.shape, own.strides) for view, own in given) else None
