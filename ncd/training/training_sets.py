"""Record a run's training sets in trained-on.npz, without delaying the start of training."""

from concurrent.futures import Future, wait

from ncd.runs.overlap import (
    TrainingSet,
    get_problem_hashes,
    read_training_sets,
    resolve_training_sets,
    select_used_sets,
    write_training_sets,
)
from ncd.runs.run import Run
from ncd.runtime.background import start_in_background
from ncd.training.plan import TrainingPlan
from pipeline.console import log_message

_GRACE_SECONDS = 1.0  # enough for about 10,000 problems


class TrainingSetRecorder:
    """Hashes the contexts of `plan`'s training problems on another thread, which takes 0.1 ms for each.

    Until that finishes, the run has the hashes from the pack's index. Only rank 0 calls the methods.
    """

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan = plan
        self._future: Future[list[TrainingSet]] | None = None

    def _write_initial_sets(self) -> None:
        plan, inherited = self._plan, []
        if plan.parent and plan.resolved.settings.init:
            parent = Run(plan.resolved.settings.init)
            inherited = select_used_sets(parent, plan.parent.weights.header.notes["step"], read_training_sets(parent))
        own = TrainingSet.from_hashes(get_problem_hashes(plan.pack, plan.train_indices))
        write_training_sets(plan.run, [*inherited, own])

    def start_hashing(self) -> None:
        """Start computing the context hashes that the run lacks. Its config.json must exist."""
        plan = self._plan
        if not plan.run.has_training_state:
            self._write_initial_sets()
        if plan.total_steps and not all(panel_size for _, panel_size in read_training_sets(plan.run)):
            self._future = start_in_background(lambda: resolve_training_sets(plan.run, plan.total_steps, plan.pack))
            wait([self._future], _GRACE_SECONDS)
            self.save_hashes()

    def save_hashes(self, *, block: bool = False) -> None:
        """Write the context hashes if they are ready. With `block`, wait for them."""
        if self._future and (block or self._future.done()):
            if not self._future.done():
                log_message("Hashing the remaining training problems, for the count of those seen in training.")
            write_training_sets(self._plan.run, self._future.result())
            self._future = None
