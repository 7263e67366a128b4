"""GPT-2's linear layer, which stores its weight transposed. Imported only for a model that has one."""

from typing import ClassVar

from transformers.pytorch_utils import Conv1D

from gemmsmith.torch.layers.linear import LinearSite
from gemmsmith.torch.operators.dispatch import launched
from gemmsmith.torch.operators.fallbacks import EDITED, decline, is_invariant
from gemmsmith.torch.operators.layers import recorded_fused
from gemmsmith.torch.operators.library import traced
from gemmsmith.torch.operators.registry import Tensor


class TunedConv1D(Conv1D):  # type: ignore[misc]
    gemmsmith_key: str
    compared: ClassVar[list[object]] = [Conv1D.forward]  # as in TunedLinear

    def forward(self, x: Tensor) -> Tensor:
        if Conv1D.forward is not self.compared[0]:
            decline(EDITED, is_invariant(self.gemmsmith_key))
            return super().forward(x)
        key, weight, bias = self.gemmsmith_key, self.weight, self.bias
        d = recorded_fused(key, x, [weight], [bias]) if traced() else launched(key, x, weight, bias)
        return super().forward(x) if d is None else d

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, gemmsmith={self.gemmsmith_key})"


class Conv1DSite(LinearSite):
    stock, tuned = Conv1D, TunedConv1D
