import pytest
from hypothesis import HealthCheck, settings
from support import running_server

from gemmsmith.tuner.driver import attached_gpus

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
