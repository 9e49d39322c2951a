"""Replay a training step's kernels from CUDA graphs, so that the host launches two graphs and not each kernel."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ncd.recipes.solver import Solver


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Destroying an earlier run's graph during a capture would invalidate that capture (pytorch#161037)."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CapturedFunction[Result]:
    """A function of fixed-shape tensors that runs eagerly once, and from then on as a CUDA graph.

    The first call is the warm-up that capture needs. It is a real call, so a resumed run computes the same steps.
    Each replay overwrites the previous result.
    """

    def __init__(self, function: Callable[..., Result], device: torch.device) -> None:
        self._function, self._stream = function, torch.cuda.Stream(device)
        self._warmed_up = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def _warm_up(self, inputs: Iterable[Tensor | None]) -> Result:
        caller = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            result = self._function(*inputs)
        caller.wait_stream(self._stream)
        self._warmed_up = True
        return result

    def __call__(self, *inputs: Tensor | None) -> Result:
        if not self._warmed_up:
            return self._warm_up(inputs)
        if self._graph is None:
            self._inputs = [None if tensor is None else torch.empty_like(tensor) for tensor in inputs]
            self._graph = torch.cuda.CUDAGraph()
            # The loader's threads allocate and wait for events during capture, which the global mode forbids.
            capture = torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local")
            with _suspend_garbage_collection(), capture:
                self._result = self._function(*self._inputs)
        for static_input, tensor in zip(self._inputs, inputs, strict=True):
            if static_input is not None and tensor is not None:
                static_input.copy_(tensor)
        self._graph.replay()
        return self._result


class GradientBuffer:
    """All gradients of a solver as views of one tensor, whose address a graph can keep.

    It replaces DistributedDataParallel for a captured step: one all-reduce follows the replay, outside the graph.
    """

    def __init__(self, solver: Solver, world_size: int) -> None:
        self._world_size = world_size
        parameters: list[nn.Parameter] = solver.get_trainable_parameters()
        sizes = [parameter.numel() for parameter in parameters]
        self._gradients = parameters[0].new_zeros(sum(sizes))
        for parameter, gradient in zip(parameters, self._gradients.split(sizes), strict=True):
            parameter.grad = gradient.as_strided(parameter.shape, parameter.stride())
        if world_size > 1:
            for tensor in solver.state_dict().values():
                source = tensor.contiguous()
                dist.broadcast(source, 0)
                tensor.copy_(source)

    def average_over_ranks(self) -> None:
        if self._world_size > 1:
            dist.all_reduce(self._gradients.div_(self._world_size))

    def zero_gradients(self) -> None:
        self._gradients.zero_()


def make_capturable(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    """Move each learning rate into a tensor, since a graph would keep the value that a float had at capture."""
    for group in optimizer.param_groups:
        group["lr"] = torch.full([], group["lr"], device=device)
        if "capturable" in group:
            group["capturable"] = True
