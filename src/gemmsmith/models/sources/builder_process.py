"""Has transformers build a model, in a process of its own whose time and memory are capped."""

import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Mapping
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, TypeVar

from pydantic import TypeAdapter

from gemmsmith.models.layers import Model
from gemmsmith.models.sources.config import MAX_BLOCKS, Config
from gemmsmith.tuner.errors import Busy, InvalidInput

Answer = TypeVar("Answer")

MAX_SECONDS = 100  # less than the client waits
MAX_MEMORY = 4 << 30
ANSWER: TypeAdapter[Model | str] = TypeAdapter(Model | str)  # what the builder prints: the model, or why there is none

_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONUTF8": "1"}
_ENVIRONMENT |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # each thread's buffers count as memory
# These would have transformers load code, or a quantiser's library.
_NEVER_PASSED = re.compile(r"auto_map|trust_remote_code|quantization_config|_?(attn|experts)_implementation\w*")
_BLOCKS = re.compile(r"(n|num|\w*coder)_(\w+_)?(layers?|blocks)|(\w*coder_)?depths?")
_MAX_DEPTH = 20
_one_at_a_time = threading.Lock()


def build(config: Config) -> Model:
    remedy = "install gemmsmith[models], or give the checkpoint's folder, which needs neither"
    require(f"model_type {config.model_type!r} needs PyTorch and transformers; {remedy}")
    return run(harmless(config.values))


def require(problem: str) -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise InvalidInput("file", problem)


def run(config: Mapping[str, Any]) -> Model:
    return ask(f"{__package__}.builder", config, ANSWER)


def ask(module: str, question: object, answers: TypeAdapter[Answer | str]) -> Answer:
    """Runs a module whose program is `builder.serve`."""
    if isinstance(answer := answers.validate_json(_ask(module, json.dumps(question))), str):
        raise InvalidInput("file", answer)
    return answer


@lru_cache(maxsize=4)  # the upload form sends its file again with every change of an option
def _ask(module: str, question: str) -> bytes:
    if not _one_at_a_time.acquire(timeout=5):
        raise Busy("another model is being read; try again shortly")
    try:
        # -P keeps the working folder, which may be the model's repository, off the path of imports.
        command, env = [sys.executable, "-P", "-m", module], os.environ | _ENVIRONMENT
        ended = subprocess.run(command, input=question.encode(), capture_output=True, env=env, timeout=MAX_SECONDS)
    except subprocess.TimeoutExpired:
        raise InvalidInput("file", f"building the model took more than the limit of {MAX_SECONDS} s") from None
    finally:
        _one_at_a_time.release()
    last = (ended.stderr if ended.returncode else ended.stdout).strip().rpartition(b"\n")[2]
    if ended.returncode:
        problem = f"transformers stopped with code {ended.returncode}, given {MAX_MEMORY >> 30} GiB"
        raise InvalidInput("file", f"{problem}: {last.decode(errors='replace')[:300]}")
    return last


def harmless(value: Any, depth: int = 0) -> Any:
    """A config without what would load code. Refuses at once what would only run into a cap."""
    if depth > _MAX_DEPTH:
        raise InvalidInput("file", f"the config is nested more than the limit of {_MAX_DEPTH} deep")
    if isinstance(value, list):
        return [harmless(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"} and value["__float__"] in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])  # as transformers writes what JSON lacks
    for key, counts in value.items():
        for count in counts if isinstance(counts, list) else [counts]:  # a vision model has one for each stage
            if isinstance(count, int) and count > MAX_BLOCKS and _BLOCKS.fullmatch(key[:100]):
                raise InvalidInput("file", f"the config's {key} is {count}, more than the limit of {MAX_BLOCKS:,}")
    return {key: harmless(item, depth + 1) for key, item in value.items() if not _NEVER_PASSED.fullmatch(key)}
