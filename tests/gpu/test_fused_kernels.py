"""The fused kernels in bf16 against the plain model in fp32."""

import pytest
import torch

from ncd.models.fused import convolution, find_hardware_obstacle, stem, weight_gradient
from tests.gpu import GPU_MARKS
from tests.models.fused.reference import build_solver, compute_features_and_gradients, get_relative_errors

pytestmark = GPU_MARKS


@pytest.mark.parametrize(("image_size", "problem_count", "candidate_index"), [(96, 27, 0), (100, 3, 1), (256, 14, -1)])
def test_the_fused_kernels_are_as_accurate_as_cudnn(monkeypatch, image_size, problem_count, candidate_index):
    device = torch.device("cuda")
    if obstacle := find_hardware_obstacle(device, "bf16"):
        pytest.skip(obstacle)

    def launch_candidate(kernel, launch, candidates, *_):
        return launch(candidates[candidate_index % len(candidates)])

    for module in (convolution, stem, weight_gradient):
        monkeypatch.setattr(module, "launch_tuned", launch_candidate)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    solver = build_solver(image_size, device)
    expected = compute_features_and_gradients(solver, problem_count, "fp32", fused=False)
    plain, fused, repeated = (
        compute_features_and_gradients(solver, problem_count, "bf16", fused=fused) for fused in (False, True, True)
    )
    plain_errors, fused_errors = get_relative_errors(plain, expected), get_relative_errors(fused, expected)
    assert fused_errors != plain_errors
    assert all(fused_errors[name] < 1.25 * plain_errors[name] for name in expected), (fused_errors, plain_errors)
    assert all(torch.equal(fused[name], repeated[name]) for name in expected)
