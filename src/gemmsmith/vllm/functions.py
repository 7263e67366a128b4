"""Where the plug-in gets its functions: from a bundle, or else from the store, which tunes what it lacks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gemmsmith.torch.layers.site import label_of
from gemmsmith.tuner.bundle.load import load
from gemmsmith.tuner.runtime.function import Function, calls_of
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.vllm import log
from gemmsmith.vllm.norms import NormSite
from gemmsmith.vllm.options import Options
from gemmsmith.vllm.site import Left, Site

_RACES = "vllm-races"


class Functions(NamedTuple):
    by_id: dict[str, Function]
    failures: Mapping[str, str]  # why others are missing, by their names
    races: Path  # the folder that keeps theirs

    def lack(self, *workloads: Workload) -> str | None:
        """Why one of these has no function."""
        names = (w.default_name for w in workloads if w.function_id not in self.by_id)
        return next((self.failures.get(name, f"the bundle has no {name}") for name in names), None)


def functions_for(
    name: str, sites: Sequence[Site], norms: Sequence[NormSite], left: Sequence[Left], options: Options, config: Any
) -> Functions:
    if options.bundle:
        bundle = options.bundle.expanduser().absolute()
        return Functions(_by_id(load(bundle)), {}, bundle.with_name(f"{bundle.name}.{_RACES}"))
    # These load the service, which a bundle does not need.
    from gemmsmith.service.client.models import ModelOutline
    from gemmsmith.service.models.schemas import Engine
    from gemmsmith.torch import tuning_client
    from gemmsmith.torch.outline import layer_outlines
    from gemmsmith.torch.tuning import specs_of

    ranks = config.parallel_config.tensor_parallel_size
    fused = {(label_of(norm.path), w.default_name): w for norm in norms for w in norm.workloads}
    calls = Counter((label_of(site.path), site.workload.default_name) for site in sites)
    page = ModelOutline(
        name,
        layer_outlines({**calls, **dict.fromkeys(fused, 0)}),  # which would count their layers twice
        list(dict.fromkeys(f"{label_of(path)}: {reason}" for path, reason in left)),
        Engine.of("vllm", ranks, ranks if config.parallel_config.enable_expert_parallel else None),
    )
    specs = specs_of((w.fields() for w in (*(site.workload for site in sites), *fused.values())), options.m)
    log.info("gemmsmith needs %d functions. Tuning those that the store lacks takes some minutes", len(specs))
    functions, failures = tuning_client.obtain(specs, {site.gpu for site in sites}, trials=options.trials, model=page)
    return Functions(_by_id(functions), failures, tuning_client.local_settings().data_dir / _RACES)


def _by_id(functions: Mapping[str, Function]) -> dict[str, Function]:
    return {calls_of(function).workload.function_id: function for function in functions.values()}
