"""The files of a checkpoint that lie side by side."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from gemmsmith.models.description import Checkpoint
from gemmsmith.models.sources import safetensors
from gemmsmith.models.sources.safetensors import Tensors
from gemmsmith.service.imports import foreign, workload_json
from gemmsmith.service.imports.contents import MAX_BYTES, START, text_of
from gemmsmith.tuner.errors import InvalidInput

CONFIG = "config.json"
QUANTISERS_FILES = ("hf_quant_config.json", "quantize_config.json")
INDEX = ".safetensors.index.json"


def checkpoint_in(folder: Path, index: Path | None = None) -> Checkpoint:
    config, shards = folder / CONFIG, _shards(folder, index)
    if not shards:
        if not config.exists():
            pipeline = "; of a diffusers pipeline, give one part's folder" * (folder / "model_index.json").exists()
            raise InvalidInput("file", f"is a folder with no {CONFIG} and no safetensors file{pipeline}")
        foreign.check_json(_json(config))
        return beside(config, None)
    tensors: Tensors = {}
    for shard in shards:
        with _about(shard), shard.open("rb") as file:
            if not safetensors.recognises(start := file.read(START)):
                foreign.check_start(start)
                raise InvalidInput("file", "is not a safetensors file")
            tensors |= safetensors.header(file, start)
    return beside(config, tensors)


def beside(config: Path, tensors: Tensors | None) -> Checkpoint:
    return Checkpoint(_json(config) if config.exists() else {}, quantiser_beside(config), tensors)


def quantiser_beside(config: Path) -> dict[str, Any] | None:
    """x.config.json goes with x.hf_quant_config.json, so that one folder may hold several models' configs."""
    if config.name.endswith(CONFIG):
        for name in QUANTISERS_FILES:
            if (path := config.with_name(config.name.removesuffix(CONFIG) + name)).exists():
                return _json(path)
    return None


def _shards(folder: Path, index: Path | None) -> list[Path]:
    """A folder may hold the same weights twice, as model.safetensors and consolidated.safetensors, say."""
    indexes = sorted(folder.glob(f"*{INDEX}"), key=lambda path: (path.name != f"model{INDEX}", path))
    if not index and (whole := folder / "model.safetensors").exists():
        return [whole]
    if not (index := index or next(iter(indexes), None)):
        return sorted(folder.glob("*.safetensors"))
    if not isinstance(names := _json(index).get("weight_map"), dict):
        raise InvalidInput("file", f"{index.name} has no weight_map")
    shards = sorted({folder / Path(str(name)).name for name in names.values()})
    missing = [shard.name for shard in shards if not shard.exists()]
    if missing and len(missing) < len(shards):
        raise InvalidInput("file", f"has no {missing[0]!r}, which {index.name} lists; fetch it, or give {CONFIG}")
    return [] if missing else shards


def _json(path: Path) -> dict[str, Any]:
    with _about(path), path.open("rb") as file:
        return json_object(file)


def json_object(file: BinaryIO, limit: int = MAX_BYTES) -> dict[str, Any]:
    match workload_json.parse(text_of(file, file.read(START), limit)):
        case [dict(value)]:
            return value
    raise InvalidInput("file", "should be one JSON object")


@contextmanager
def _about(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(str(path), str(error.strerror)) from None
    except InvalidInput as error:
        raise InvalidInput(str(path), error.problem) from None
