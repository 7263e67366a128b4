import gc
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings
from postgres import Postgres
from support import running_server

from gemmsmith.tuner.runtime.driver import attached_gpus

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # a full collection walks every library that any test imports
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # or Inductor builds and loads a probe for each of the CPU's vector units


def pytest_collection_modifyitems(items):
    if not attached_gpus():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One real `gemmsmith serve`, shared by every test that can tell its own workloads from the others'."""
    with running_server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def mock(tmp_path_factory):
    """The file of a mock CUDA driver. Each `MockGpu` loads a copy of its own."""
    from c_api import build_mock_driver

    return build_mock_driver(tmp_path_factory.mktemp("mock") / "mock.so")


@pytest.fixture(scope="session")
def quick_compile():
    from quick_compiler import quick_compiler

    with quick_compiler() as compile_source:
        yield compile_source


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def blank_sqlite(tmp_path_factory):
    from gemmsmith.service.cli.serve import migrated
    from gemmsmith.service.store.settings import Settings

    database = migrated(Settings.of(tmp_path_factory.mktemp("blank")))
    database.engine.dispose()
    return database.settings.data_dir / "gemmsmith.db"


@pytest.fixture(params=["sqlite", "postgresql"])
def store_settings(request, tmp_path_factory):
    """Of an empty, migrated database of each kind. It is always in the same place, so `serving` can keep its app."""
    from gemmsmith.service.store.settings import Settings

    shutil.rmtree(folder := tmp_path_factory.getbasetemp() / "store", ignore_errors=True)
    folder.mkdir()
    if request.param == "postgresql":
        return Settings.of(folder, request.getfixturevalue("postgres").migrated_database("store"))
    shutil.copy(request.getfixturevalue("blank_sqlite"), folder)
    return Settings.of(folder)


@pytest.fixture(scope="session")
def stand_in_tuners():
    """Each keeps a child process, so tests share them."""
    from in_process import Tuners

    with Tuners() as tuners:
        yield tuners


@pytest.fixture
def api(store_settings, stand_in_tuners, monkeypatch):
    """The service in this process, on each kind of database, where a job runs only when the test says so."""
    from in_process import remembered_space, serving

    for user in ("search.compile_cache", "space.draft"):
        monkeypatch.setattr(f"gemmsmith.tuner.{user}.build_space", remembered_space)
    with serving(store_settings, stand_in_tuners) as running:
        yield running
