"""The plug-in that puts tuned kernels inside vLLM. docs/vllm.md says how it is asked for."""

import logging
from functools import wraps
from typing import Any

OPTIONS_KEY = "gemmsmith"  # in vLLM's additional_config

log = logging.getLogger("vllm.gemmsmith")  # under vLLM's logger, to share its handlers


def register() -> None:
    """vLLM calls this in each of its processes, perhaps twice, and before it has a config.

    The step that follows the loading of weights is the one place that has a whole model in its checkpoint's layout.
    """
    from vllm.config import get_current_vllm_config_or_none
    from vllm.model_executor.model_loader import base_loader

    stock = base_loader.process_weights_after_loading
    if hasattr(stock, "gemmsmith"):
        return

    @wraps(stock)
    def process_weights_after_loading(model: Any, *args: Any, **kwargs: Any) -> None:
        config = get_current_vllm_config_or_none()
        if config and isinstance(config.additional_config, dict) and OPTIONS_KEY in config.additional_config:
            from gemmsmith.vllm.plugin import tune_model

            tune_model(model, config, lambda: stock(model, *args, **kwargs))
        else:
            stock(model, *args, **kwargs)

    process_weights_after_loading.gemmsmith = True  # type: ignore[attr-defined]
    base_loader.process_weights_after_loading = process_weights_after_loading
