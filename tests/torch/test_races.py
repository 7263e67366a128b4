"""The files that keep races, and races that run out of memory."""

import logging
from contextlib import nullcontext
from math import inf
from unittest.mock import MagicMock

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from gemmsmith.torch import races  # noqa: E402
from gemmsmith.torch.races import recorded_speedups  # noqa: E402


def test_only_what_the_folder_lacks_is_raced(tmp_path, caplog):
    raced = []

    def race(sizes):
        raced.extend(sizes)
        return {m: m / 2 for m in sizes}

    def speedups(folder, gpu, sizes):
        raced.clear()
        return recorded_speedups(folder, {"gpu": gpu}, sizes, race, logging.getLogger())

    assert (speedups(tmp_path, "a", [1, 2]), raced) == ({1: 0.5, 2: 1}, [1, 2])
    assert (speedups(tmp_path, "a", [2, 3]), raced) == ({2: 1, 3: 1.5}, [3])
    (file,) = tmp_path.glob("*.json")
    assert (speedups(tmp_path, "b", [2]), raced) == ({2: 1}, [2])
    file.write_bytes(file.read_bytes()[:-9])
    assert (speedups(tmp_path, "a", [2]), raced) == ({2: 1}, [2])
    assert (speedups(file / "unwritable", "a", [2]), raced) == ({2: 1}, [2])
    assert "each start repeats them" in caplog.text


@pytest.mark.parametrize("step", ["capture_begin", "capture_end"])
def test_a_capture_that_fails_gives_the_caller_its_stream_back(monkeypatch, step):
    """PyTorch's own `graph` runs here, over mock streams."""
    current = ["the caller's"]

    class OnStream:
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.before, current[0] = current[0], self.stream

        def __exit__(self, *_):
            current[0] = self.before

    graph = MagicMock(**{f"{step}.side_effect": torch.OutOfMemoryError})
    mocks = {"stream": OnStream, "CUDAGraph": lambda: graph, "device": nullcontext}
    for name, mock in (mocks | {"synchronize": list, "current_device": int}).items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch._C, "_host_emptyCache", list, raising=False)
    monkeypatch.setattr(races, "_capture_stream", lambda gpu: "the capture's")
    with pytest.raises(torch.OutOfMemoryError):
        races.speedup([list], [list], torch.device("cpu"))
    assert current == ["the caller's"]


def test_a_rival_that_alone_runs_out_of_memory_loses(monkeypatch):
    too_large, cpu = MagicMock(side_effect=torch.OutOfMemoryError), torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    assert races.eager_speedup(too_large, list, cpu) == inf
    with pytest.raises(torch.OutOfMemoryError):
        races.eager_speedup(too_large, too_large, cpu)
