"""Make a rank that holds one microbatch compute what it would with the global batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

_ORIGINAL_BATCH_NORM = F.batch_norm


def _all_reduce_sum(local: Tensor) -> Tensor:
    total = local.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total.clone()  # compiled on torch 2.11, returning the mutated tensor gives zero gradients (pytorch#180642)


class _AllReduceSum(torch.autograd.Function):
    """A differentiable all-reduce. Every rank's loss depends on the sum, so the gradients are summed too."""

    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        return _all_reduce_sum(local)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _all_reduce_sum(gradient)


def gathered(share: Tensor) -> tuple[Tensor, int]:
    """Concatenate every rank's `share` along axis 0, differentiably. Return it with this rank's offset in it."""
    if not dist.is_initialized():
        return share, 0
    rank, zeros = dist.get_rank(), torch.zeros_like(share)
    padded = torch.cat([share if other == rank else zeros for other in range(dist.get_world_size())])
    return _AllReduceSum.apply(padded), rank * len(share)


def has_batch_statistics(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training for module in model.modules())


def _apply_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`F.batch_norm` over all ranks. PyTorch's SyncBatchNorm has no CPU back end, so no test here could run it."""
    if not training or not dist.is_initialized():
        return _ORIGINAL_BATCH_NORM(input, running_mean, running_var, weight, bias, training, momentum, eps)
    channels = input.to(torch.promote_types(input.dtype, torch.float32)).movedim(1, -1)
    local_variance, local_mean = torch.var_mean(channels, list(range(input.ndim - 1)), correction=0)
    means, variances = gathered(torch.stack([local_mean, local_variance])[None])[0].unbind(1)
    mean = means.mean(0)
    variance = (variances + (means - mean).square()).mean(0)
    if running_mean is not None and running_var is not None:
        count = len(means) * input.numel() // len(mean)
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * count / (count - 1), momentum)
    scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
    normalized = (channels - mean) * scale
    return (normalized if bias is None else normalized + bias).movedim(-1, 1).to(input.dtype)


@contextmanager
def synchronize_batch_norm() -> Iterator[None]:
    """Give BatchNorm the statistics of all ranks.

    It patches `F.batch_norm` temporarily, which works for any network and modifies none. A `TorchFunctionMode` would
    miss what activation checkpointing recomputes in the backward pass.
    """
    previous, F.batch_norm = F.batch_norm, _apply_batch_norm
    try:
        yield
    finally:
        F.batch_norm = previous
