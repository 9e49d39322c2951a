"""`ncd.fit`, `ncd.load` and `ncd.evaluate`. docs/own-model.md has examples."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ncd.evaluation.eval_set import EvalSet
from ncd.evaluation.evaluate import evaluate_scorer, evaluate_solver
from ncd.evaluation.scoring import Scorer
from ncd.recipes import Recipe
from ncd.runs.inference import LOADED_NETWORKS, TrainedSolver, load_solver
from ncd.runs.output_paths import OutputPath, check_output_paths
from ncd.runs.run import Run
from ncd.runs.schema import EvalResult
from ncd.runtime.distributed import get_distributed_context
from ncd.user_code.loading import check_not_importing
from pipeline import Pack, UserError, open_pack
from pipeline.devices import get_default_device, get_local_gpu
from pipeline.errors import format_option
from pipeline.remote.url import PathOrUrl
from pipeline.selection import Selection


def _to_pack(pack: Pack | PathOrUrl) -> Pack:
    return pack if isinstance(pack, Pack) else open_pack(pack)


def fit(
    pack: Pack | PathOrUrl,
    out: str | os.PathLike[str],
    recipe: str | Recipe | None = None,
    *,
    trust_code: bool = False,
    **options: Any,
) -> Run:
    """Train a new run, or resume one. Under a launcher, every process must call this.

    Args:
        pack: The training data: a pack, or its path or URL.
        out: The run's directory.
        recipe: A built-in recipe's name, `FILE.py:Name`, or a `Recipe`. The default is "ncd".
        trust_code: Whether to import user code from the run that `init` names.
        **options: The options of `ncd train` except `config`, with underscores. `model` may be the class itself.
    """
    from ncd.training.plan import build_training_plan  # Accelerate takes a second to import
    from ncd.training.trainer import run_training

    check_not_importing()
    run, distributed = Run(out), get_distributed_context()
    with distributed.sync_errors():
        pack = _to_pack(pack)
        if distributed.is_main:
            check_output_paths([OutputPath(format_option("out", str(run.path)), run.path, "root")])
    plan = build_training_plan(pack, run, {"recipe": recipe, **options}, distributed, trust_code=trust_code)
    run_training(plan, distributed)
    return run


def load(
    run: str | os.PathLike[str],
    *,
    trust_code: bool = False,
    checkpoint: str | None = None,
    device: torch.device | str | None = None,
    **code: Any,
) -> TrainedSolver:
    """Load a run's trained solver. This imports no DALI, and does not change the random state.

    Args:
        run: The run's directory, or "builtin:raven" or "builtin:pgm".
        trust_code: Whether to import the user code that the run holds.
        checkpoint: "best" or "last". The default is the best by validation, if the run has it.
        device: The default is the GPU, if there is one.
        **code: `model=` or `recipe=`: the user code to use instead of the run's copy.
    """
    if device is None:
        device = get_default_device()
        if device.type == "cuda" and "LOCAL_RANK" in os.environ:  # no process group: other ranks may not call this
            device = get_local_gpu()
    elif torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise UserError(f"`device` is {device}, but PyTorch finds no GPU. Omit `device`, or pass 'cpu'.")
    return load_solver(Run(run), torch.device(device), trust_code=trust_code, checkpoint=checkpoint, code=code)


@contextmanager
def _enter_eval_mode(function: Any) -> Iterator[None]:
    """If `function` is a module or a module's method, put that module in eval mode until the block ends."""
    owner = getattr(function, "__self__", function)
    modes = {module: module.training for module in owner.modules()} if isinstance(owner, torch.nn.Module) else {}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def evaluate(
    solver: TrainedSolver | Callable[[torch.Tensor], Any],
    pack: Pack | PathOrUrl,
    split: str = "test",
    *,
    only: Iterable[str] = (),
    without: Iterable[str] = (),
    fraction: float = 1.0,
    seed: int = 0,
    audit: bool = False,
    decode: str | None = None,
) -> EvalResult:
    """Measure a solver's accuracy, without writing to its run. Under a launcher, every process must call this.

    Args:
        solver: The result of `load`, or a function from uint8 panels `[B, 16, S, S]` to scores `[B, 8]`. A function
            gets tensors on the device, at the pack's panel size. NaN, or a tie for the highest score between
            candidates with different pixels, is no answer: it counts as wrong, and in `unanswered`.
        pack: A pack, or its path or URL.
        split: "train", "val", "test" or "all".
        only, without, fraction, seed: Select problems, as in `Pack.select`.
        audit: Whether to also measure the accuracy with the context blanked or replaced.
        decode: "gpu" or "host", as in `Loader`.
    """
    pack, distributed = _to_pack(pack), get_distributed_context()
    eval_set = EvalSet(pack, split, Selection.from_options(pack.family, only, without, fraction, seed), decode)
    if isinstance(solver, TrainedSolver):
        return evaluate_solver(solver, eval_set, distributed, audit=audit).result
    if isinstance(solver, torch.nn.Module) and solver in LOADED_NETWORKS:
        raise UserError(
            "`solver` is a run's `.model`, which does not resize or scale panels. Pass the result of `ncd.load` itself."
        )
    if not callable(solver):
        raise UserError(f"`solver` is {solver!r}. Pass the result of `ncd.load`, or a function of panels.")
    with _enter_eval_mode(solver):
        scorer = Scorer(solver, distributed.device, distributed, pack.manifest.panel_size, decode=decode)
        return evaluate_scorer(scorer, eval_set, audit=audit)[0]
