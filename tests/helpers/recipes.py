"""The recipes of docs/epilogues.md, each with what it should give, written apart in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.workload.arguments import arguments_of
from gemmsmith.tuner.workload.fields import Workload

N, K, HEAD = 768, 512, 128


class Recipe(NamedTuple):
    text: str
    expected: Callable  # takes the product and the call's keywords, and gives the outputs in order
    fields: dict | None = None

    def workload(self, m):
        return Workload.parse({"m": m, "n": N, "k": K, "dtype": "bf16", "epilogue": self.text} | (self.fields or {}))


def _rope(x, cos, sin):
    heads = x.unflatten(-1, (-1, HEAD))
    first, second = heads.chunk(2, -1)
    return (heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).flatten(-2)


def _normed(x, weight):
    return functional.rms_norm(x.unflatten(-1, (-1, HEAD)), (HEAD,), weight, 1e-6).flatten(-2)


def _attention_inputs(acc, cos, sin, q_norm=None, k_norm=None):
    q, k, v = acc.split([512, 128, 128], -1)
    if q_norm is not None:
        q, k = _normed(q, q_norm), _normed(k, k_norm)
    return _rope(q, cos, sin), _rope(k, cos, sin), v


def _norms_first_half(acc, residual, gamma):
    h = acc + residual
    return h, h * gamma, (h.square().mean(-1) + 1e-6).rsqrt()


def _quantised(acc):
    h = (functional.silu(acc[:, :N]) * acc[:, N:]).unflatten(-1, (-1, 128))
    scales = h.abs().amax(-1) / 448
    return (h / scales[..., None]).flatten(-2), scales


_QKV = {"widths": "512,128,128"}
RECIPES = {
    "residual": Recipe(
        "d[m, n] = acc + residual[m, n]; squares[m] = row_sum(d * d)",
        lambda acc, residual: (acc + residual, (acc + residual).square().sum(-1)),
    ),
    "rms_norm": Recipe(
        "d[m, n] = acc + residual[m, n]\nscaled[m, n] = d * gamma[n]\nfactor[m] = rsqrt(row_sum(d * d) / 768 + 1e-6)",
        _norms_first_half,
    ),
    "row_scale": Recipe("d[m, n] = acc * factor[m]", lambda acc, factor: (acc * factor[:, None],)),
    "rope": Recipe(
        "rotated = acc * cos[m, n % 128] + rotate_half(acc, 128) * sin[m, n % 128]\n"
        "d[m, n] = where(n < 640, rotated, acc)",
        _attention_inputs,
        _QKV,
    ),
    "normed_rope": Recipe(
        "weight = where(n < 512, q_norm[n % 128], k_norm[n % 128])\n"
        "x = acc * rsqrt(block_sum(acc * acc, 128) / 128 + 1e-6) * weight\n"
        "d[m, n] = where(n < 640, x * cos[m, n % 128] + rotate_half(x, 128) * sin[m, n % 128], acc)",
        _attention_inputs,
        _QKV,
    ),
    "layer_norm": Recipe(
        "d[m, n] = acc + residual[m, n]; sums[m] = row_sum(d); squares[m] = row_sum(d * d)",
        lambda acc, residual: (acc + residual, (acc + residual).sum(-1), (acc + residual).square().sum(-1)),
    ),
    "gated_residual": Recipe(
        "d[m, n] = residual[m, n] + gate[m // 64, n] * acc",
        lambda acc, residual, gate: (residual + gate.repeat_interleave(64, 0)[: len(acc)] * acc,),
    ),
    "soft_cap": Recipe("d[m, n] = cap * tanh(acc / cap)", lambda acc, cap: (cap * (acc / cap).tanh(),)),
    "fp8": Recipe(
        "h = silu(gate) * up\n"
        "scale = max(block_max(abs(h), 128), 1e-20) / 448\n"
        "d[m, n]: e4m3 = h / scale\n"
        "scales[m, n // 128] = scale",
        _quantised,
        {"gate": "halves"},
    ),
}


def arguments_for(w, device):
    """Random ones by keyword, and their product in f64."""
    random, given = torch.Generator(device).manual_seed(w.m), dict.fromkeys(w.epilogue_graph.number_slots, 1.5)
    for argument in (argument for argument in arguments_of(w) if not argument.output):
        array = argument.array(w)
        tensor = torch.empty_strided(
            array.shape, array.strides, dtype=getattr(torch, DTYPES[array.dtype].array), device=device
        )
        given[argument.keyword] = tensor.normal_(0, K**-0.5 if argument.name == "a" else 1, generator=random)
    weights = torch.cat([given[name] for name in ("b", "b1", "b2") if name in given], -1)
    return given, given["a"].double() @ weights.double()


def check(recipe, outputs, given, product):
    own = {name: value for name, value in given.items() if name not in ("a", "b", "b1", "b2")}
    expected = recipe.expected(product, **{name: torch.as_tensor(value).double() for name, value in own.items()})
    for found, wanted in zip(outputs if isinstance(outputs, tuple) else [outputs], expected, strict=True):
        rounding = max(torch.finfo(found.dtype).eps, 1e-4)
        assert found.shape == wanted.shape
        torch.testing.assert_close(found.double(), wanted, rtol=rounding, atol=0.01 if found.itemsize == 1 else 1e-3)
