"""CUDA's rule of binary compatibility."""

import pytest

from gemmsmith.intrins.arch import compatible_archs


@pytest.mark.parametrize(
    ("device", "built"),
    [
        (70, []),
        (75, [75]),
        (80, [80]),
        (86, [86, 80]),
        (87, [87]),
        (89, [89, 86, 80]),
        (90, [90]),
        (91, []),
        (103, [103, 100]),
        (107, [103, 100]),
        (110, [110]),
        (121, [121, 120]),
        (130, []),
    ],
)
def test_a_gpu_runs_cubins_of_its_major_version_nearest_first(device, built):
    assert compatible_archs(f"sm_{device}") == [f"sm_{number}" for number in built]
