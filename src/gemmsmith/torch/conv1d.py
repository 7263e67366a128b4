"""GPT-2's linear layer, which stores its weight transposed. Imported only for a model that has one."""

from transformers.pytorch_utils import Conv1D

from gemmsmith.torch.launching import launched
from gemmsmith.torch.linear import LinearSite
from gemmsmith.torch.operators import Tensor, traced
from gemmsmith.torch.tracing import recorded_fused


class TunedConv1D(Conv1D):  # type: ignore[misc]
    gemmsmith_key: str

    def forward(self, x: Tensor) -> Tensor:
        key, weight, bias = self.gemmsmith_key, self.weight, self.bias
        d = recorded_fused(key, x, [weight], [bias]) if traced() else launched(key, x, weight, bias)
        return super().forward(x) if d is None else d

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, gemmsmith={self.gemmsmith_key})"


class Conv1DSite(LinearSite):
    stock, tuned = Conv1D, TunedConv1D
