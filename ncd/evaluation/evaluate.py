"""Evaluate a scoring function or a run. Every rank calls these functions, and gets the complete result."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ncd.evaluation.audit import run_audits
from ncd.evaluation.eval_set import EvalSet
from ncd.evaluation.predictions import Predictions, check_run_scores
from ncd.evaluation.predictions_csv import write_predictions_csv
from ncd.evaluation.scoring import Scorer, check_pack_across_ranks
from ncd.evaluation.summary import summarize_predictions, upgrade_result
from ncd.runs.inference import NOISE_SAMPLE_SIZE, TrainedSolver, load_solver, warn_if_other_family
from ncd.runs.overlap import count_seen_problems, get_training_selection, start_seen_count
from ncd.runs.results import find_stored_result, store_result
from ncd.runs.run import Run, broadcast_run
from ncd.runs.schema import EvalResult, RunResult, TrainingSetRef
from ncd.runtime.distributed import DistributedContext
from pipeline.errors import format_option


class Evaluation(NamedTuple):
    result: RunResult
    predictions: Predictions


def evaluate_scorer(
    scorer: Scorer, eval_set: EvalSet, *, audit: bool = False, require_finite: bool = False
) -> tuple[EvalResult, Predictions]:
    """Return the accuracy and the predictions of `scorer` on `eval_set`. With `audit`, also run the context ablations.

    With `require_finite`, a highest score that is NaN or infinite raises `UserError`.
    """
    distributed, pack, indices = scorer.distributed, eval_set.pack, eval_set.indices
    with distributed.abort_on_rank_failure():
        check_pack_across_ranks(pack, distributed)
        with distributed.sync_errors():
            loader = scorer.create_loader(pack, indices)
        with loader:
            predictions = scorer.predict(loader, pack, indices, label="Evaluating", total=len(loader))
        if require_finite:
            with distributed.sync_errors():
                check_run_scores(predictions.scores, lambda row: pack.get_key(indices[row]))
        audits = run_audits(scorer, pack, indices, predictions.candidates) if audit else None
    result = EvalResult(
        **pack.manifest.dataset_info,
        **summarize_predictions(pack, eval_set.split, indices, predictions),
        data=pack.address,
        split=eval_set.split,
        selection=eval_set.selection_description,
        audit=audits,
    )
    return result, predictions


def load_on_all_ranks(
    run: Run, distributed: DistributedContext, *, trust_code: bool, checkpoint: str | None = None
) -> TrainedSolver:
    """Call `load_solver` on every rank of `distributed`, of which only rank 0 needs access to `run`."""
    with broadcast_run(run, distributed, weights=True) as local_run, distributed.sync_errors():
        return load_solver(local_run, distributed.device, trust_code=trust_code, checkpoint=checkpoint)


def evaluate_solver(
    solver: TrainedSolver, eval_set: EvalSet, distributed: DistributedContext, *, audit: bool = False
) -> Evaluation:
    """Like `evaluate_scorer`, but the result also records `solver`'s run and training data."""
    config, settings, pack, indices = solver.config, solver.config.settings, eval_set.pack, eval_set.indices
    seen_future = distributed.run_on_main(lambda: start_seen_count(solver.run, solver.step, pack, indices))
    scorer = Scorer.from_recipe(solver.score_resized, solver.resolved, solver.device, distributed, eval_set.decode)
    eval_result, predictions = evaluate_scorer(scorer, eval_set, audit=audit, require_finite=True)
    if distributed.is_main:
        warn_if_other_family(solver.run, config, pack.family.name)
        solver.warn_about_pixels(pack.decode_records(pack.read_records(indices[:NOISE_SAMPLE_SIZE])))
    seen_count = distributed.broadcast_from_main(lambda: seen_future.result() if seen_future else None)
    training_selection = get_training_selection(settings).description
    result = RunResult(
        **vars(replace(eval_result, seen_in_training=seen_count)),
        run=str(solver.run.path),
        recipe=settings.recipe,
        labels=config.uses_labels,
        init=settings.init,
        checkpoint=solver.checkpoint,
        step=solver.step,
        weights_hash=solver.weights_hash,
        finished=solver.run.is_finished,
        precision=solver.precision,
        trained_on=TrainingSetRef(**vars(config.data), split=settings.split, selection=training_selection),
    )
    return Evaluation(result, predictions)


def try_store_result(run: Run, eval_set: EvalSet, evaluation: Evaluation) -> str:
    """Store `evaluation` of `eval_set` in `run`, unless that is read-only. Return a message that says which."""
    if run.is_builtin:
        return f"{run.path} is part of the package, so the result is not stored in it."
    write_csv = partial(write_predictions_csv, eval_set.pack, eval_set.indices, evaluation.predictions)
    try:
        csv_path = store_result(run, evaluation.result, write_csv)
    except OSError as error:
        return (
            f"Cannot store the result in {run.path}: {error.strerror}. "
            f"To write the predictions elsewhere, run `ncd evaluate` with {format_option('csv')}."
        )
    return f"Predictions for each problem: {csv_path}"


def _find_result(run: Run, eval_set: EvalSet, checkpoint: str | None) -> RunResult | None:
    run.read_config()  # raises if the directory is not a run
    pack, kind = eval_set.pack, run.select_checkpoint(checkpoint)
    result = find_stored_result(run, pack.manifest.fingerprint, eval_set.split, eval_set.selection_description, kind)
    if result and result.unanswered is None:
        result = upgrade_result(run, result, pack)
        if result and result.unanswered and result.precision != "fp32":
            return None  # a new evaluation breaks the ties that rounding caused
    if result and result.seen_in_training is None:
        return replace(result, seen_in_training=count_seen_problems(run, result.step, pack, eval_set.indices))
    return result


def get_or_compute_result(
    run: Run,
    eval_set: EvalSet,
    distributed: DistributedContext,
    *,
    trust_code: bool = False,
    checkpoint: str | None = None,
) -> RunResult:
    """Return the stored result of `run`'s current weights on `eval_set`, or evaluate them and store it."""
    if result := distributed.broadcast_from_main(lambda: _find_result(run, eval_set, checkpoint)):
        return result
    solver = load_on_all_ranks(run, distributed, trust_code=trust_code, checkpoint=checkpoint)
    evaluation = evaluate_solver(solver, eval_set, distributed)
    if distributed.is_main:
        distributed.log_on_main(try_store_result(run, eval_set, evaluation))
    return evaluation.result
