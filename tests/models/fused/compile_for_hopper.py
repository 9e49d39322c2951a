"""Compile every tile configuration of every kernel for sm_90, with no GPU, and print each one's resources as JSON."""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ncd.models.fused import backbone, convolution, stem, weight_gradient
from ncd.models.resnet import Backbone

_compiled_configs = set()


class OfflineDriver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_kernel(kernel, *arguments, grid, warmup, run=JITFunction.run, **options):
    compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
    resources = {"shared_bytes": compiled.metadata.shared, "uses_wgmma": "wgmma.mma_async" in compiled.asm["ptx"]}
    print(json.dumps({"kernel": kernel.__name__, **resources}))


def launch_new_candidates(kernel, launch, candidates, *_):
    """Compile each configuration once for a kernel, and the last, which has the largest tiles, for every layer."""
    for config in candidates[:-1]:
        if (kernel, config) not in _compiled_configs:
            _compiled_configs.add((kernel, config))
            launch(config)
    return launch(candidates[-1])


if __name__ == "__main__":
    triton.runtime.driver.set_active(OfflineDriver())
    JITFunction.run = compile_kernel
    convolution.launch_tuned = stem.launch_tuned = weight_gradient.launch_tuned = launch_new_candidates
    panels, lines = torch.zeros(1, 16, 96, 96, dtype=torch.uint8), torch.zeros(10, 3, dtype=torch.int64)
    cells = stem.gather_cells(panels, lines, torch.ones(3), torch.zeros(3), torch.bfloat16)
    backbone.compute_features(Backbone(frozen=True), cells).sum().backward()
