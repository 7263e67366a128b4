"""Where the backend gets its functions: from a bundle, or else from the store, which tunes what it lacks."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gemmsmith.models.rows import DEFAULT_M
from gemmsmith.torch.backend.fusions import Fusion
from gemmsmith.torch.backend.nodes import Unsupported, example, size_of
from gemmsmith.torch.backend.options import Options
from gemmsmith.torch.tuning import specs_of
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.runtime.function import Function, calls_of
from gemmsmith.tuner.workload.spec import Spec, merge

_RACES = "compile-races"
_written: dict[Path, list[Spec]] = {}  # what each bundle holds. The graphs of a model are compiled one by one


class Functions:
    """Those of one graph."""

    def __init__(self, options: Options) -> None:
        self._options, bundle = options, options.functions()
        self._found = {} if bundle is None else _by_default_name(bundle)
        self._failures: dict[str, str] = {}

    def obtain(self, fusions: Sequence[Fusion]) -> None:
        """All at once, so that they are tuned side by side."""
        known = self._found.keys() | self._failures.keys()
        specs = [spec for spec in needs_of(fusions, self._options) if spec.name not in known]
        if specs and self._options.bundle is None:
            try:
                functions, failures = self._from_store(specs, fusions)
            except GemmsmithError as error:
                functions, failures = {}, {spec.name: str(error) for spec in specs}
            self._found |= functions
            self._failures |= failures

    def of(self, fusion: Fusion) -> Function:
        name = fusion.workload.default_name
        if name not in self._found:
            raise Unsupported(self._failures.get(name, f"the bundle has no kernel for {name}"))
        return self._found[name]

    def keep(self, fusions: Sequence[Fusion]) -> None:
        """Writes `out`, with the functions of these and of every earlier graph."""
        if self._options.out is not None and fusions:
            out = Path(self._options.out).expanduser().absolute()
            specs = [spec.thinned() for spec in merge([*_written.get(out, ()), *needs_of(fusions, self._options)])]
            if specs != _written.get(out):
                self._from_store(specs, fusions, out)
                _written[out] = specs

    @property
    def races(self) -> Path | None:
        """The folder that keeps their races. A bundle that is already loaded has none."""
        if isinstance(bundle := self._options.bundle, Mapping):
            return None
        if bundle is not None:
            folder = Path(bundle).expanduser().absolute()
            return folder.with_name(f"{folder.name}.{_RACES}")
        from gemmsmith.torch.tuning_client import local_settings

        return local_settings().data_dir / _RACES

    def _from_store(
        self, specs: Sequence[Spec], fusions: Sequence[Fusion], out: Path | None = None
    ) -> tuple[dict[str, Function], dict[str, str]]:
        from gemmsmith.torch import tuning_client  # which loads the service, and a bundle does not need that

        options, devices = self._options, {example(fusion.gemm.a).device.index or 0 for fusion in fusions}
        return tuning_client.obtain(
            specs, devices, out=out, server=options.server, trials=options.trials, seconds=options.seconds
        )


def needs_of(fusions: Iterable[Fusion], options: Options) -> list[Spec]:
    """Without the option `m`, a fixed M is tuned alone."""
    specs = {}
    for fusion in fusions:
        rows = size_of(fusion.gemm.rows)
        m = options.m or (rows if isinstance(rows, int) else DEFAULT_M)
        if (key := (fusion.workload.function_id, str(m))) not in specs:
            (specs[key],) = specs_of([fusion.workload.fields()], m)
    return merge(specs.values())


def _by_default_name(bundle: Mapping[str, Function]) -> dict[str, Function]:
    return {calls_of(function).workload.default_name: function for function in bundle.values()}
