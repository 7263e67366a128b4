"""Files that users take for a list of GEMMs or a model's config, and what to give in their place."""

import re
from typing import Any

from gemmsmith.models.rows import whole
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.spec import MAX_VALUES_OF_M

_TRACE = "or a PyTorch profiler trace of it"
_MODEL = f"give the model's config.json or safetensors files, {_TRACE}"
_BY_START = {
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": f"is an ONNX model; {_MODEL}",
    rb"GGUF[\x00-\x09]": f"is a GGUF model; {_MODEL}",
    rb"\x89HDF": f"is an HDF5 file, such as a Keras model; {_MODEL}",
    rb"PK\x03\x04.{26}[^/]{0,200}/data\.pkl|\x80[\x02-\x05]": f"is a pickle, such as a PyTorch checkpoint; {_MODEL}",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is a spreadsheet or a zip archive; save it as CSV UTF-8, or unpack it",
    rb"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x1f\x8b": "is compressed, and not with gzip alone; decompress it",
    rb".{257}ustar(\x0000|  \x00)": "is a tar archive; unpack it, and give a file or folder from it",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|%PDF-": "is a picture or a PDF; give its table as a CSV file",
    rb"version https://git-lfs": "is a Git LFS pointer; run `git lfs pull`, or give the model's config.json",
}
_DIFFUSERS = f"is a diffusers config; give the folder of one part with its safetensors files, such as unet, {_TRACE}"
_BY_KEY = {
    "_diffusers_version": _DIFFUSERS,
    "_class_name": _DIFFUSERS,
    "peft_type": "is a PEFT adapter's config; give the config.json of its base model",
    "weight_map": "is the index of a checkpoint's shards; give its folder",
    "quantization": "describes only a checkpoint's quantisation; give the config.json too, with this beside it",
    "tokenizer_class": "is a tokenizer's config; give the model's config.json",
    "transformers_version": "is a generation config, or another with no model_type; give the model's config.json",
    "nodes": "is an execution trace or a graph; give the trace that the profiler's export_chrome_trace writes",
    "definition": "is a trace or a solution of FlashInfer-Bench; give the definition that it names",
}


def check_start(start: bytes) -> None:
    for pattern, problem in _BY_START.items():
        if re.match(pattern, start, re.DOTALL):
            raise InvalidInput("file", problem)


def check_json(value: Any) -> None:
    if isinstance(value, dict) and value.keys().isdisjoint({"model_type", "workloads", "n"}):
        for key, problem in _BY_KEY.items():
            if key in value:
                raise InvalidInput("file", problem)
        _check_vllm_table(value)


def _check_vllm_table(value: dict[str, Any]) -> None:
    """Its keys are values of M. The file's name has some of the sizes, but for experts neither K nor top k."""
    tuned = [whole(key) for key, tiles in value.items() if isinstance(tiles, dict) and "BLOCK_SIZE_M" in tiles]
    if values := sorted(set(tuned) - {0}):
        m = ",".join(map(str, values)) if len(values) <= MAX_VALUES_OF_M else f"{values[0]}..{values[-1]}"
        problem = "is a table of vLLM's tuned Triton kernels, which has values of M but no shapes"
        raise InvalidInput("file", f"{problem}; give the model's config.json with --for vllm --m {m}")
