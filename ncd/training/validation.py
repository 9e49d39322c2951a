"""Validation accuracy, the best step, and early stopping."""

from functools import partial

from ncd.evaluation.metrics import score_predictions
from ncd.evaluation.scoring import Scorer
from ncd.recipes.solver import Solver
from ncd.runs.inference import score_with_tie_break
from ncd.runs.schema import TrainerState
from ncd.runtime.distributed import DistributedContext
from ncd.runtime.precision import select_scoring_precision
from ncd.training.plan import TrainingPlan


class Validator:
    """Scores `solver` on `plan`'s validation problems. Every rank of `distributed` must call its methods."""

    def __init__(self, plan: TrainingPlan, solver: Solver, distributed: DistributedContext) -> None:
        self._plan, self._distributed = plan, distributed
        precision = select_scoring_precision(plan.resolved.settings.precision, distributed.device)
        score = partial(score_with_tie_break, solver, precision=precision)
        self._scorer = Scorer.from_recipe(
            score, plan.resolved, distributed.device, distributed, plan.trainer_config.decode
        )
        self._loader = self._scorer.create_loader(plan.pack, plan.validation_indices)

    def run_validation(self, state: TrainerState) -> float:
        """Return the accuracy. Only a recipe that uses labels may select a checkpoint, so only it updates `state`."""
        pack, indices = self._plan.pack, self._plan.validation_indices
        stats = score_predictions(self._scorer.predict(self._loader, pack, indices).candidates, pack.targets[indices])
        accuracy = stats.correct / stats.problems
        self._distributed.log_on_main(
            f"Step {state.step}: validation accuracy {accuracy:.1%} of {stats.problems:,} problems"
        )
        if self._plan.resolved.recipe.labels:
            state.validations_since_best += 1
            if accuracy > state.best_accuracy:
                state.best_step, state.best_accuracy, state.validations_since_best = state.step, accuracy, 0
        return accuracy

    def should_stop(self, state: TrainerState) -> bool:
        """Return whether `state` has had `patience` validations without an improvement."""
        patience = self._plan.trainer_config.patience
        return patience is not None and state.validations_since_best >= patience

    def close(self) -> None:
        self._loader.close()
