"""The plug-in that puts tuned kernels inside vLLM. docs/vllm.md says how it is asked for."""

import logging
from functools import cache, wraps
from typing import Any

OPTIONS_KEY = "gemmsmith"  # in vLLM's additional_config

log = logging.getLogger("vllm.gemmsmith")  # under vLLM's logger, to share its handlers


@cache
def register() -> None:
    """vLLM calls this in each of its processes, perhaps twice, and before it has a config.

    So nothing more is imported or changed until a worker is made whose config asks for it.
    """
    try:
        from vllm.v1.worker.worker_base import WorkerBase
    except ImportError:
        log.info("gemmsmith does not know this release of vLLM, and does nothing")
        return
    stock = WorkerBase.__init__

    @wraps(stock)
    def __init__(worker: Any, *args: Any, **kwargs: Any) -> None:
        stock(worker, *args, **kwargs)
        if is_asked_for(config := getattr(worker, "vllm_config", None)):
            from gemmsmith.vllm.plugin import prepare

            prepare(config)

    WorkerBase.__init__ = __init__


def is_asked_for(config: Any) -> bool:
    additional = getattr(config, "additional_config", None)
    return isinstance(additional, dict) and OPTIONS_KEY in additional
