import pytest

# The condition is a string, so that it is evaluated after conftest.py has set CUDA_VISIBLE_DEVICES.
GPU_MARKS = [pytest.mark.gpu, pytest.mark.skipif("not torch.cuda.is_available()", reason="needs an NVIDIA GPU")]
