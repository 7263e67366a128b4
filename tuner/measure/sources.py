"""The CUDA files that only measuring needs."""

from importlib.resources import files

_FOLDER = files("gemmsmith.tuner.measure") / "kernels"
REFERENCE = (_FOLDER / "reference.cu").read_text(encoding="utf-8")
SECOND_PASS = (_FOLDER / "second_pass.cu").read_text(encoding="utf-8")
