"""Every network in the registry."""

import pytest
import torch

from ncd.models.registry import MODELS, create_model
from tests.models.inputs import generate_panels


@pytest.mark.parametrize("name", MODELS)
def test_registered_model_runs_forward_and_backward(name):
    panels = generate_panels("pgm", [0, 1])
    with torch.device("cpu" if name == "regions" else "meta") as device:  # region extraction reads the pixels
        model = create_model(name, columns=True)
    scores = model(panels.to(device))
    scores.sum().backward()
    assert scores.shape == (2, 8)
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)
