"""NCD's ResNet-18 with frozen BatchNorm, as Triton kernels for Hopper GPUs. `resnet.py` is the reference.

Activations are [H, W, N, C], and weights [C_out, kernel_y, kernel_x, C_in]. A tile holds many images at one pixel
position. A convolution is then a sum of matrix products over the taps that lie inside the image, and taps in the zero
padding are skipped: 40% of the work at 3x3 px, and 21% at 6x6.
"""

import os
from functools import cache

import torch

from ncd.runtime.environment import find_compile_obstacle


@cache
def find_hardware_obstacle(device: torch.device, precision: str) -> str:
    """Return why the kernels cannot run on `device` in `precision`, or an empty string if they can."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "" if precision == "fp32" else f"Triton's interpreter needs fp32, not {precision}"
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return "they need a Hopper GPU, such as an H100"
    if precision != "bf16":
        return f"they need bf16, not {precision}"
    return find_compile_obstacle(device)
