"""The files that keep races."""

import logging

import pytest

pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from gemmsmith.torch.races import recorded_speedups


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
