"""Tuned kernels in PyTorch models, for inference: eagerly, in CUDA graphs and under torch.compile."""

from gemmsmith.torch import saved_models
from gemmsmith.torch.operators.gemm import Operator
from gemmsmith.torch.placement import swap
from gemmsmith.torch.pretrained.loader import from_pretrained
from gemmsmith.torch.report import Outcome, Report
from gemmsmith.torch.tuning import tune, workloads

__all__ = ["Operator", "Outcome", "Report", "from_pretrained", "swap", "tune", "workloads"]

saved_models.add_old_paths()
