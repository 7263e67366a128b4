"""Whether another process used the GPU during a race. One that only holds memory there disturbs no timing.

NVML's process ids may be the host's or a sandbox's, and differ even between its own calls. So they are only counted,
and never compared with ours.
"""

import time
from collections.abc import Callable
from typing import Any

import pynvml

STEP_S = 0.2  # NVML's sample period is from 1/6 s to 1 s
STEPS = 11  # over two of the longest, so that one whole period lies after the race


class Watch:
    """Make one just before a race."""

    def __init__(self, device: object) -> None:
        self._device, self._began_us = device, time.time_ns() // 1000
        self._had_company = self._has_company()

    def contended(self, *, patient: bool) -> bool:
        """Ask once the GPU has finished all of our work.

        The sample that covers a race comes after it. With company, `patient` waits for that, and for the GPU to fall
        idle now that we are. Company that NVML cannot show to be idle counts as busy.
        """
        if patient and (self._had_company or self._has_company()) and not self._falls_idle():
            return True
        return self._others_ran()

    def _has_company(self) -> bool:
        return len(self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()) > 1

    def _others_ran(self) -> bool:
        samples = self._ask(pynvml.nvmlDeviceGetProcessUtilization, self._began_us) or ()
        return len({sample.pid for sample in samples if sample.smUtil}) > 1  # one of them is this process

    def _falls_idle(self) -> bool:
        for _ in range(STEPS):
            time.sleep(STEP_S)
            rates = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
            if rates is None or self._others_ran():
                return False
            if not rates.gpu:
                return True
        return False

    def _ask(self, query: Callable[..., Any], *arguments: int) -> Any:
        """None where there is no sample yet, or the query is not supported, as under MIG."""
        try:
            return query(self._device, *arguments)
        except pynvml.NVMLError:
            return None
