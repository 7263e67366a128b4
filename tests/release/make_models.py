"""Makes a release's models.pt.xz with that release's own code: tuned models, saved whole, each with a call's result.

PYTHONPATH=RELEASE/src:RELEASE/tests python tests/release/make_models.py tests/release/COMMIT
"""

import io
import lzma
import sys
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import gemmsmith.torch

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 32}
IDS = torch.tensor([[3, 10, 17, 24, 31]])


def linear(out):
    model, x = torch.nn.Sequential(torch.nn.Linear(128, 64, bias=False)).half(), torch.randn(3, 128).half()
    expected = model(x)
    assert gemmsmith.torch.swap(model, gemmsmith.load(out / "bundle.tar.gz"))[0].swapped
    return {"linear": (model, x, expected)}


def of_transformers(scratch):
    from c_api import build_mock_driver
    from computing_gpu import bundle_for
    from quantised_checkpoints import CASES, GPTQ, gptq, write
    from quantised_gpu import quantised_gpu
    from tiny_models import tiny

    models = {}
    for family in ("gpt2", "qwen3_moe"):
        model = tiny(family, torch.float16, **SMALL, max_position_embeddings=8)
        models[family] = model, IDS, model(IDS).logits
        gemmsmith.torch.swap(model, bundle_for(model))
    changes = {"write": partial(gptq, size=32), "config": GPTQ | {"group_size": 32}, "sizes": SMALL | {"head_dim": 8}}
    stock = write(replace(CASES["experts_gptq"], **changes), scratch)
    (scratch / "gpu").mkdir()
    with quantised_gpu(build_mock_driver(scratch / "mock.so"), scratch / "gpu"), chdir(scratch):
        return models | {"quantised": (gemmsmith.torch.from_pretrained(".", m=8), IDS, stock(IDS).logits)}


if __name__ == "__main__":
    out, saved = Path(sys.argv[1]), io.BytesIO()
    with torch.no_grad(), TemporaryDirectory() as scratch:
        later = of_transformers(Path(scratch)) if hasattr(gemmsmith.torch, "from_pretrained") else {}
        torch.save(linear(out) | later, saved)
    (out / "models.pt.xz").write_bytes(lzma.compress(saved.getvalue()))
