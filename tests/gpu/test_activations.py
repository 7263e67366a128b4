"""Activations over every 16-bit input, in units of the output's last place."""

import math

import ml_dtypes
import numpy as np
import pytest
from cases import parse

from gemmsmith import Function
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.space.draft import draft

pytestmark = pytest.mark.gpu

TRUE = {
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("activation", TRUE)
@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_an_activation_is_within_one_place_of_the_truth(activation, name, dtype):
    import cupy

    kernel = draft(parse(f"1x65536x0 dtype={name} bias=true activation={activation}")[0], ARCHS[gpu(0).arch])
    inputs = np.arange(65536, dtype=np.uint16).view(dtype)
    empty = cupy.empty((1, 0), dtype), cupy.empty((65536, 0), dtype).T
    got = Function("f", [Entry(kernel, 1)])(*empty, bias=cupy.asarray(inputs)).get()[0].astype(float)

    x = inputs.astype(float)
    wanted, finite = TRUE[activation](x), np.isfinite(x)
    place = np.spacing(np.abs(wanted).astype(dtype)).astype(float)
    assert not (np.abs(got - wanted) > np.maximum(place, 1e-10))[finite].any()
    assert np.isfinite(got[finite]).all()
    assert np.isnan(got[np.isnan(x)]).all()
    assert not np.isfinite(got[x == np.inf]).any()
