"""Runs a layer through vLLM's method and through its function, with its real weights."""

import torch

from gemmsmith.models.layers import Module
from gemmsmith.torch.layers.comparison import worst_row
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.workload.fields import SCALE_BLOCK
from gemmsmith.vllm.formats import Unsupported
from gemmsmith.vllm.norms import NormSite, native_add_norm
from gemmsmith.vllm.site import Site

ROWS = 16
TOLERANCE = 0.015  # rounding to bf16 gives a third of it
# FP8 experts quantise between their GEMMs. vLLM may round those scales to powers of two, and then the two sides'
# errors are independent, and 0.027 each.
TOLERANCE_OF_FP8_EXPERTS = 0.07
_SCALES = (1 / 16, 1, 4, 16)  # of an input's rows: small ones show a bias, and large ones a clamp
_FP8_MAX = 448


def compare(site: Site, our_layer: Module) -> None:
    """Raises Unsupported unless they agree. Rows that would share a scale with far larger ones get their own call."""
    w, random = site.workload, torch.Generator(site.device).manual_seed(0)
    parts = _sample(site, random).chunk(len(_SCALES) if site.weights.scales_rows_together else 1)
    calls = [site.inputs(x, random) for x in parts]
    found = torch.cat([site.ours(our_layer, *inputs) for inputs in calls])
    # vLLM may write over x, and return memory that its next call uses again.
    expected = torch.cat([site.stock(site.layer, *inputs).clone() for inputs in calls])
    _check(found, expected, TOLERANCE_OF_FP8_EXPERTS if w.top_k and w.a_from != "none" else TOLERANCE)


def compare_norm(site: NormSite) -> None:
    random, layers = torch.Generator(site.before.device).manual_seed(0), (site.before.layer, site.after.layer)
    inputs = site.inputs(_sample(site.before, random), random)
    for found, expected in zip(
        site.fused(layers, *inputs), site.unfused(native_add_norm, layers, *inputs), strict=True
    ):
        _check(found, expected, TOLERANCE)


def _check(found: Tensor, expected: Tensor, tolerance: float) -> None:
    if not expected.isfinite().all() or not expected.any():
        raise Unsupported("its weights give vLLM only zeros, or no finite result, so it cannot be checked")
    if not (distance := worst_row(found, expected)) <= tolerance:
        raise Unsupported(f"vLLM computes something else: on a test input the results differ by {distance:.2g}")


def _sample(site: Site, random: torch.Generator) -> Tensor:
    """If the kernel quantises x, it is one that loses nothing by that, whichever way a scale is rounded."""
    x = torch.randn(ROWS, site.workload.k, generator=random, device=site.device, dtype=torch.float32)
    if site.workload.a_from != "none":
        x = (x * 128).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).float()
        x[:, ::SCALE_BLOCK] = _FP8_MAX
        x /= 128
    scales = x.new_tensor(_SCALES).repeat_interleave(ROWS // len(_SCALES))
    return (x * scales[:, None]).to(site.layer.params_dtype)
