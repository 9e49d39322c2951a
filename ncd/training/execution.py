"""Choose how a launch executes its steps: eagerly, compiled or on fused kernels, and with or without a CUDA graph."""

from typing import NamedTuple

from ncd.recipes.solver import Solver
from ncd.runs.schema import TrainerConfig
from ncd.runtime.distributed import DistributedContext
from ncd.runtime.environment import find_compile_obstacle
from ncd.runtime.whole_batch import has_batch_statistics


class ExecutionPath(NamedTuple):
    compiled: bool
    fused_kernels: bool
    cuda_graph: bool

    def describe_modes(self) -> str:
        """Return a clause for each mode that is on, such as ", compiled"."""
        clauses = (", compiled", ", with fused kernels", ", as a CUDA graph")
        return "".join(clause for clause, enabled in zip(clauses, self, strict=True) if enabled)


def _find_graph_obstacle(solver: Solver, precision: str, distributed: DistributedContext) -> str:
    if distributed.device.type != "cuda":
        return "the device is not a GPU"
    if not (solver.regular and solver.supports_cuda_graph):
        return "the solver does not set `regular` and `supports_cuda_graph`"
    if precision == "fp16":
        return "fp16's loss scaler synchronizes with the GPU"
    if distributed.world_size > 1 and (solver.compares_problems or has_batch_statistics(solver)):
        return "the forward pass communicates with the other processes"
    return ""


def select_execution_path(
    solver: Solver, config: TrainerConfig, precision: str, distributed: DistributedContext
) -> ExecutionPath:
    """Return the fastest path for `solver` in `precision` that `config` and every rank of `distributed` allow."""

    def is_available(mode: str, local_obstacle: str) -> bool:
        if obstacle := distributed.gather_first_message(local_obstacle):
            distributed.log_on_main(f"Training without {mode}: {obstacle}.")
        return not obstacle

    device = distributed.device
    fused = compiled = captured = False
    if config.fused_kernels:
        fused = is_available("fused kernels", solver.find_fusion_obstacle(device, precision))
    if not fused and (device.type == "cuda" if config.compile is None else config.compile):
        compiled = is_available("torch.compile, which is slower", find_compile_obstacle(device))
    if config.cuda_graph:
        captured = is_available("a CUDA graph", _find_graph_obstacle(solver, precision, distributed))
    return ExecutionPath(compiled, fused, captured)
