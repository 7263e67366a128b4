"""What the tests of the plug-in share."""

import logging
from contextlib import contextmanager
from importlib.metadata import entry_points
from itertools import count
from types import SimpleNamespace

import pytest
import vllm_host as host
from quantised_checkpoints import edit_tensors

import gemmsmith.vllm
from gemmsmith.models.rows import Options
from gemmsmith.models.sources import builder, builder_process
from gemmsmith.service.imports.files import read_path


@pytest.fixture(autouse=True)
def engine(gpu, tmp_path, monkeypatch, caplog):
    """Loads models. Each race gives `speedup(site, m)`, whether the site is a layer or a norm."""
    entry_points(group="vllm.general_plugins")["gemmsmith"].load()()  # as vLLM does, and so more than once
    monkeypatch.setenv("GEMMSMITH_DATA_DIR", str(tmp_path / "store"))
    monkeypatch.setattr(builder_process, "run", builder.describe)  # for gpt-oss, without a subprocess
    monkeypatch.setattr(gemmsmith.vllm.log, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, gemmsmith.vllm.log.name)
    starts = count()

    def race(site, our_layer, sizes):
        engine.races.append(site.path)
        return {m: engine.speedup(site, m) for m in sizes}

    @contextmanager
    def start(options={}, rank=0, **settings):  # noqa: B006
        engine.config = host.engine_config(tmp_path, options, **settings)
        with host.loaded(engine.config, tmp_path / f"rendezvous{next(starts)}", rank) as model:
            gpu.launches.clear()
            yield model

    engine = SimpleNamespace(start=start, gpu=gpu, races=[], speedup=lambda site, m: 1.2)
    monkeypatch.setattr("gemmsmith.vllm.race.speedups", race)
    monkeypatch.setattr("gemmsmith.vllm.race.norm_speedups", lambda site, sizes: race(site, None, sizes))
    with host.stand_in_kernels():
        yield engine


def locked(folder, **options):
    specs = read_path(folder / "config.json", Options(engine="vllm", **options)).specs
    return {spec.workloads[0].id for spec in specs}


def scramble(folder):
    """Spoils a checkpoint's matrices and norms, and returns what puts them back."""
    file = folder / "model.safetensors"
    original = file.read_bytes()

    def flip(tensors):
        tensors.update({name: tensor.flip(0) for name, tensor in tensors.items() if tensor.ndim > 1 or "norm" in name})

    edit_tensors(folder, flip)

    def restore():
        file.unlink()
        file.write_bytes(original)

    return restore
