"""ResNet-18 with torchvision's state-dict keys, and the loading of its pretrained weights."""

import pickle
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models import resnet18

from pipeline.errors import UserError, format_option

FEATURE_COUNT = 512
_STEM_CHUNK_PIXELS = 8 * 96 * 96
_IMAGENET_REPOSITORY = "timm/resnet18.tv_in1k"


def _apply_conv_norm(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    """Return `norm(conv(x))`. In eval mode, `norm` is folded into the convolution's weight and bias."""
    if norm.training:
        return norm(conv(x))
    assert norm.running_var is not None and norm.running_mean is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight, bias = conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale
    return F.conv2d(x, weight, bias, conv.stride, conv.padding)


class Backbone(nn.Module):
    """ResNet-18 without its classifier. If `frozen` is true, BatchNorm stays in eval mode and gets no gradients."""

    def __init__(self, frozen: bool) -> None:
        super().__init__()
        self.frozen = frozen
        resnet = resnet18()
        self.conv1, self.bn1 = resnet.conv1, resnet.bn1
        self.layer1, self.layer2, self.layer3, self.layer4 = resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4
        for norm in self._get_norm_layers():
            norm.requires_grad_(not frozen)
        self.train()

    def _get_norm_layers(self) -> list[nn.BatchNorm2d]:
        return [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._get_norm_layers():
            norm.train(mode and not self.frozen)
        return self

    def _apply_stem(self, images: Tensor) -> Tensor:
        chunks = [images]
        if images.is_cpu and not self.bn1.training:  # twice as fast when each chunk's output fits in the cache
            chunks = list(images.split(max(_STEM_CHUNK_PIXELS // images[0, 0].numel(), 1)))
        pooled = [F.max_pool2d(_apply_conv_norm(chunk, self.conv1, self.bn1), 3, 2, 1) for chunk in chunks]
        return torch.cat(pooled).relu_()  # ReLU commutes with max pooling, and has a quarter of the work after it

    def forward(self, images: Tensor) -> Tensor:
        """Return features [N, 512] for `images` [N, 3, S, S]."""
        x = self._apply_stem(images)
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            shortcut = x if block.downsample is None else _apply_conv_norm(x, *block.downsample)
            x = _apply_conv_norm(x, block.conv1, block.bn1).relu_()
            x = _apply_conv_norm(x, block.conv2, block.bn2).add_(shortcut).relu_()
        return x.float().mean((2, 3))


def _fetch_imagenet_weights() -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(_IMAGENET_REPOSITORY, "model.safetensors")  # compute nodes often have no network
    try:
        return cached if isinstance(cached, str) else hf_hub_download(_IMAGENET_REPOSITORY, "model.safetensors")
    except Exception as error:  # the hub's client raises the exceptions of several libraries
        raise UserError(
            f"Cannot download the ImageNet weights ({type(error).__name__}). Download model.safetensors from "
            f"huggingface.co/{_IMAGENET_REPOSITORY} and pass {format_option('weights', 'FILE')}, "
            f"or pass {format_option('weights', 'random')}."
        ) from None


def load_backbone_weights(backbone: Backbone, weights: str) -> None:
    """Load `weights` into `backbone`: "imagenet", or a safetensors or PyTorch file with torchvision's keys."""
    path = Path(_fetch_imagenet_weights() if weights == "imagenet" else weights)
    if not path.is_file():
        raise UserError(f"{format_option('weights', str(path))} is not a file. Pass a file path, imagenet or random.")
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        backbone.load_state_dict({name: value for name, value in state.items() if not name.startswith("fc.")})
    except (SafetensorError, RuntimeError, pickle.UnpicklingError, EOFError, KeyError, AttributeError):
        raise UserError(
            f"{format_option('weights', str(path))} is not a ResNet-18 state dict with torchvision's keys. "
            f"Use model.safetensors from {_IMAGENET_REPOSITORY}."
        ) from None
