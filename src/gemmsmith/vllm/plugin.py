"""From a loaded model to one whose layers call tuned kernels, with a line in the log for each kind of layer."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import vllm

from gemmsmith.models.layers import Module
from gemmsmith.tuner.workload.fields import digest
from gemmsmith.vllm import OPTIONS_KEY, is_asked_for, log
from gemmsmith.vllm.options import Options

RELEASES = ("0.26", "0.36")  # of vLLM, which .ci/run tests
_LEAVES_ALL = "gemmsmith leaves every layer to vLLM: %s"
_LAYERS_KEY = "gemmsmith_layers"  # in additional_config, which is part of the key of vLLM's compile cache


def prepare(config: Any) -> None:
    """Before any weights are read, so that a wrong option does not wait for them. `config` is vLLM's."""
    Options.parse(config.additional_config[OPTIONS_KEY])
    if ".".join(vllm.__version__.split(".")[:2]) in RELEASES:
        from gemmsmith.vllm.norms import add_pass

        # A list, since a draft or a multimodal model is compiled with a shallow copy of the config.
        config.additional_config = config.additional_config | {_LAYERS_KEY: []}
        add_pass(config)
        _wrap_loader()
    else:
        log.warning(_LEAVES_ALL, f"it knows vLLM {' and '.join(RELEASES)}, not {vllm.__version__}")


@cache
def _wrap_loader() -> None:
    """The step after the loading of weights is the one place that has a whole model in its checkpoint's layout."""
    from vllm.config import get_current_vllm_config_or_none
    from vllm.model_executor.model_loader import base_loader

    stock = base_loader.process_weights_after_loading

    def process_weights_after_loading(model: Module, model_config: Any, *args: Any, **kwargs: Any) -> None:
        process_weights = partial(stock, model, model_config, *args, **kwargs)
        if is_asked_for(config := get_current_vllm_config_or_none()):  # a process may hold several engines
            tune_model(model, model_config.model, config, process_weights)
        else:
            process_weights()

    base_loader.process_weights_after_loading = process_weights_after_loading


def tune_model(model: Module, name: str, config: Any, process_weights: Callable[[], None]) -> None:
    """The model is the engine's own or its draft. `process_weights` is vLLM's next step."""
    began, options = time.monotonic(), Options.parse(config.additional_config[OPTIONS_KEY])
    if reason := _obstacle(config):
        log.warning(_LEAVES_ALL, reason)
        process_weights()
        return
    from gemmsmith.vllm.discovery import sites_of  # which need a release that is known
    from gemmsmith.vllm.functions import functions_for
    from gemmsmith.vllm.norms import norm_sites_of, obstacle_to_norms
    from gemmsmith.vllm.site import Left
    from gemmsmith.vllm.takeover import Takeover

    found = list(sites_of(model, config))
    sites = [site for site in found if not isinstance(site, Left)]
    norms = [Left("the norms", reason)] if (reason := obstacle_to_norms(config)) else list(norm_sites_of(model, sites))
    left = [site for site in found if isinstance(site, Left)]
    norm_sites = [norm for norm in norms if not isinstance(norm, Left)]
    functions = functions_for(name, sites, norm_sites, left, options, config)
    takeover = Takeover(config, functions, left=[*left, *(norm for norm in norms if isinstance(norm, Left))])
    for site in sites:
        takeover.offer(site)
    process_weights()
    takeover.offer_norms(norm_sites)

    keys = [(site.path, site.key) for site in takeover.taken], [(site.path, site.keys) for site in takeover.fused]
    config.additional_config[_LAYERS_KEY].append(digest(keys))
    _log_lines("gemmsmith runs %s at %s", ((site.path, str(site.verdict)) for site in takeover.taken))
    _log_lines("gemmsmith fuses %s into %s", ((site.path, "the layers around it") for site in takeover.fused))
    _log_lines("gemmsmith leaves %s to vLLM: %s", takeover.left)
    log.info("gemmsmith took %d of %d layers in %.1f s", len(takeover.taken), len(found), time.monotonic() - began)


def _obstacle(config: Any) -> str | None:
    offload = config.offload_config
    if config.lora_config:
        return "LoRA is on"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "weights are offloaded to the CPU"
    if getattr(config, "model_share_config", None):
        return "the weights are shared with other engines"
    if getattr(config.kernel_config, "monokernel", False):
        return "--monokernel reads the weights itself"
    return None


def _log_lines(message: str, outcomes: Iterable[tuple[str, str]]) -> None:
    """One for the same layer of every block that has the same outcome."""
    paths = defaultdict(list)
    for path, outcome in outcomes:
        paths[re.sub(r"\.\d+\.", ".*.", path), outcome].append(path)
    for (pattern, outcome), alike in paths.items():
        log.info(message, f"{pattern} ({len(alike)})" if len(alike) > 1 else alike[0], outcome)
