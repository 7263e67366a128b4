from functools import partial

import pytest

from gemmsmith.tuner.measure.sandbox import Sandbox
from gemmsmith.tuner.search.tuning import real_runner


@pytest.fixture(scope="module")
def certified():
    """Gives a kernel's verdict, from a child process that a crash or a hang cannot take the tests down with."""
    sandbox = Sandbox(partial(real_runner, 0))
    sandbox.start()

    def verdict(kernel):
        sandbox.prepare(kernel.manifest.workload)
        found = sandbox.call("certify", kernel, limit_s=30)
        sandbox.release()  # for tests that run beside this one
        return found

    yield verdict
    sandbox.close()
