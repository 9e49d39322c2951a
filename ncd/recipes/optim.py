"""The Muon optimizer (Jordan et al., 2024) for weight matrices."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ncd.runtime.precision import has_bf16

_A, _B, _C = 3.4445, -4.7750, 2.0315  # a quintic whose iteration drives every singular value toward 1
_NEWTON_SCHULZ_STEPS = 5


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix).to(torch.bfloat16 if has_bf16(matrix.device) else torch.float32)
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x.T if is_tall else x


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` on `matrices`, with its `lr`, `weight_decay`, `momentum` and "match_rms_adamw" scaling.

    PyTorch's always multiplies in bf16, which on a CPU without bf16 takes longer than the rest of a training step.
    """

    def __init__(self, matrices: Iterable[nn.Parameter], lr: float, weight_decay: float, momentum: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is None:
                    continue
                if not self.state[matrix]:
                    self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
                average = self.state[matrix]["momentum_buffer"].lerp_(matrix.grad, 1 - group["momentum"])
                update = _orthogonalize_matrix(matrix.grad.lerp(average, group["momentum"]))
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                scale = -0.2 * math.sqrt(max(matrix.shape))
                if isinstance(group["lr"], Tensor):  # `alpha` would read it on the host
                    matrix.addcmul_(update, group["lr"], value=scale)
                else:
                    matrix.add_(update, alpha=scale * group["lr"])


def create_muon_and_adam(model: nn.Module, lr: float, *adam_groups: dict[str, Any]) -> list[torch.optim.Optimizer]:
    """Return Muon for `model`'s weight matrices, and Adam for the rest and `adam_groups`, by default at `lr`."""
    grouped = {parameter for group in adam_groups for parameter in group["params"]}
    named = {name: parameter for name, parameter in model.named_parameters() if parameter not in grouped}
    matrices = [named.pop(name) for name in list(named) if name.endswith("weight") and named[name].ndim == 2]
    return [
        Muon(matrices, lr, weight_decay=0.05, momentum=0.9),
        torch.optim.Adam([{"params": list(named.values())}, *adam_groups], lr, (0.9, 0.98), fused=True),
    ]
