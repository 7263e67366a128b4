"""What counts as another process using the GPU, against a fake NVML with a clock of its own."""

from types import SimpleNamespace

import pynvml
import pytest

from gemmsmith.tuner.measure import contention

RACE = (10.05, 10.11)  # seconds
IDLE, ALWAYS, BURST, EARLIER = (0, 0), (0, 99), (10.06, 10.09), (3, 8)


class FakeNvml:
    """A sample comes at the end of each period, for each process that ran in it. No id is this process's own."""

    NVMLError = pynvml.NVMLError

    def __init__(self, others, period=1 / 6, lacks=(), one_id=False, hides_others=False):
        self.runs, self.period, self.now = [RACE, *others], period, RACE[0]
        self.ids = [7 if one_id else 7 + index for index in range(len(self.runs))]
        self.listed = self.ids[:1] if hides_others else self.ids
        for name in lacks:
            setattr(self, f"nvmlDeviceGet{name}", self.unsupported)

    def unsupported(self, *_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def sleep(self, seconds):
        self.now += seconds

    def time_ns(self):
        return int(self.now * 1e9)

    def ran(self, tick):
        low, high = (tick - 1) * self.period, tick * self.period
        return [pid for pid, (start, end) in zip(self.ids, self.runs, strict=True) if start < high and end > low]

    def nvmlDeviceGetComputeRunningProcesses(self, device):
        return [SimpleNamespace(pid=pid + 1000) for pid in self.listed]

    def nvmlDeviceGetProcessUtilization(self, device, since_us):
        ticks = range(int(since_us / 1e6 / self.period) + 1, int(self.now / self.period) + 1)
        if not (samples := [SimpleNamespace(pid=pid, smUtil=9) for tick in ticks for pid in self.ran(tick)]):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return [*samples, SimpleNamespace(pid=0, smUtil=0)]

    def nvmlDeviceGetUtilizationRates(self, device):
        return SimpleNamespace(gpu=9 * len(self.ran(int(self.now / self.period))))


@pytest.fixture
def race(monkeypatch):
    """Gives whether it was contended, and the seconds spent finding out."""

    def run(*others, patient=True, **quirks):
        nvml = FakeNvml(others, **quirks)
        monkeypatch.setattr(contention, "pynvml", nvml)
        monkeypatch.setattr(contention, "time", nvml)
        watch = contention.Watch("device")
        nvml.now = RACE[1]
        return watch.contended(patient=patient), nvml.now - RACE[1]

    return run


@pytest.mark.parametrize("period", [1 / 6, 1])
@pytest.mark.parametrize("quirks", [{}, {"lacks": ["ProcessUtilization"]}, {"one_id": True}], ids=str)
def test_a_busy_process_contends_and_an_idle_one_does_not(race, period, quirks):
    verdicts = [race(other, period=period, **quirks)[0] for other in (ALWAYS, IDLE, EARLIER)]
    assert verdicts == [True, False, False]


def test_a_burst_within_the_race_contends(race):
    assert race(BURST)[0]


def test_a_process_that_the_list_hides_is_found_by_its_samples(race):
    assert race(ALWAYS, period=0.1, hides_others=True) == (True, 0)


def test_company_that_cannot_be_shown_idle_contends(race):
    blind = ["ProcessUtilization", "UtilizationRates"]
    assert race(IDLE, lacks=blind)[0]
    assert not race(lacks=[*blind, "ComputeRunningProcesses"])[0]


def test_nothing_waits_on_a_gpu_of_its_own_or_without_patience(race):
    assert race() == race(IDLE, patient=False) == (False, 0)
