"""The training plan: everything that is resolved and validated before a run's directory is written to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash
from accelerate.tracking import get_available_trackers

from ncd.evaluation.scoring import check_pack_across_ranks
from ncd.recipes.builtin import BUILTIN_RECIPES
from ncd.recipes.options import resolve_default
from ncd.recipes.resolve import RECIPE_ROLE, ResolvedRecipe, find_recipe, resolve_recipe, validate_option_names
from ncd.recipes.settings import RunSettings
from ncd.recipes.solver import Solver
from ncd.runs.checkpoint_io import Checkpoint, read_weights
from ncd.runs.configuration import hash_configuration
from ncd.runs.identity import get_builtin_recipe, list_differences, load_stored_code
from ncd.runs.overlap import get_training_selection, select_training_indices
from ncd.runs.run import Run, broadcast_run
from ncd.runs.schema import RunConfig, TrainerConfig, get_trainer_options, pop_trainer_config
from ncd.runtime.distributed import DistributedContext
from ncd.runtime.precision import select_training_precision
from ncd.runtime.signals import install_signal_handler
from ncd.user_code.loading import run_in_user_scope
from pipeline import Pack, UserError
from pipeline.errors import format_option
from pipeline.pack.format import NO_TARGET
from pipeline.pack.reader import Indices
from pipeline.selection import Selection


class ResumeState(NamedTuple):
    """What rank 0 reads from the run's directory. The other ranks need no access to it."""

    config: RunConfig | None  # None for a new run
    has_best_weights: bool


class ParentRun(NamedTuple):
    """The run that `init` names."""

    weights: Checkpoint
    uses_labels: bool
    configuration: str


@dataclass(frozen=True)
class TrainingPlan:
    """The same on every rank. The loop reads it and changes nothing in it."""

    pack: Pack
    run: Run
    resolved: ResolvedRecipe  # its precision is no longer "auto"
    trainer_config: TrainerConfig
    train_indices: Indices
    validation_indices: Indices  # empty if there is no validation
    steps_per_epoch: int
    total_steps: int
    is_resuming: bool
    parent: ParentRun | None  # only for a new run with `init`


def _read_resume_state(run: Run) -> ResumeState:
    run.check_writable()
    return ResumeState(run.read_config() if run.has_training_state else None, run.get_weights_path("best").exists())


def _read_parent(init: str) -> ParentRun:
    parent = Run(init)
    checkpoint = parent.select_checkpoint()
    weights = read_weights(parent, checkpoint)
    return ParentRun(weights, parent.read_config().uses_labels, hash_configuration(parent, checkpoint))


def _inherit_options(overrides: dict[str, Any], parent: Run, trust_code: bool) -> None:
    """Add `parent`'s recipe, network options and resizing to `overrides`, unless the user has set them."""
    config = parent.read_config()
    if RECIPE_ROLE not in overrides and RECIPE_ROLE in config.code:
        overrides[RECIPE_ROLE] = load_stored_code(parent, RECIPE_ROLE, trust_code=trust_code)
    recipe, code = find_recipe(overrides[RECIPE_ROLE] if RECIPE_ROLE in overrides else get_builtin_recipe(parent))
    overrides[RECIPE_ROLE] = code or recipe
    overrides.setdefault("image_size", config.settings.image_size)
    overrides.setdefault("smooth", config.settings.smooth)
    for option in recipe.options:
        if option.inherited and overrides.keys().isdisjoint((option.name, *option.aliases)):
            if option.name in config.code:
                overrides[option.name] = load_stored_code(parent, option.name, trust_code=trust_code)
            elif not option.code:
                overrides[option.name] = config.settings.options.get(option.name)


def _restore_network_options(overrides: dict[str, Any], stored: RunSettings) -> None:
    """Let the command that started a run resume it, even if the recipe's default network has changed since."""
    recipe = BUILTIN_RECIPES.get(stored.recipe)
    if recipe and overrides.get(RECIPE_ROLE) in (recipe, recipe.name):
        for option in recipe.options:
            if option.inherited and not option.code:
                overrides.setdefault(option.name, stored.options.get(option.name))


def compute_annotations_hash(pack: Pack, resolved: ResolvedRecipe) -> str:
    """Hash the annotations of `pack` that `resolved` depends on, which the fingerprint omits. Return "" for none."""
    settings, digest = resolved.settings, xxhash.xxh3_128()
    if not (resolved.recipe.labels or settings.only or settings.without):
        return ""
    indices = Selection(settings.only, settings.without).find_indices(pack, settings.split)
    digest.update(indices.tobytes())
    if resolved.recipe.labels:
        digest.update(pack.get_column("rules")[indices].tobytes())
    return digest.hexdigest()


def check_resumable(plan: TrainingPlan, config: RunConfig, solver: Solver | None = None) -> None:
    """Raise `UserError` unless `plan`, and a newly built `solver` if given, match the run's stored `config`."""
    run, pack, resolved = plan.run, plan.pack, plan.resolved
    changes = list_differences(run, config, resolved, solver)
    if config.data.fingerprint != pack.manifest.fingerprint:
        changes.append(f"data fingerprint was {config.data.fingerprint} and is now {pack.manifest.fingerprint}")
    if not changes and config.annotations != compute_annotations_hash(pack, resolved):
        changes.append(f"{pack.location} has the same problems with different rule annotations or configurations")
    if changes:
        raise UserError(
            f"Cannot resume {run.path}: {'; '.join(changes)}. "
            f"Revert the change, or set {format_option('out')} to a new directory."
        )


def _select_validation_indices(pack: Pack, settings: RunSettings, trainer_config: TrainerConfig) -> Indices:
    """Return the labelled `val` problems that match the training selection. `fraction` does not apply to them."""
    if trainer_config.validate_every == 0 or "val" not in pack.manifest.splits:
        return np.empty(0, np.int64)
    indices = replace(get_training_selection(settings), fraction=1.0).find_indices(pack, "val")
    return np.asarray(indices[pack.targets[indices] != NO_TARGET])


def _validate_trackers(names: tuple[str, ...]) -> None:
    available = [str(tracker) for tracker in get_available_trackers()]
    for name in names:
        if name not in available:
            raise UserError(
                f"{format_option('tracker', name)} is not installed. Install it, or use one of: {', '.join(available)}."
            )


def _check_validation(plan: TrainingPlan, resume: ResumeState) -> None:
    patience, has_validation = plan.trainer_config.patience, len(plan.validation_indices) > 0
    if patience and not (has_validation and plan.resolved.recipe.labels):
        raise UserError(
            f"{format_option('patience', patience)} requires a recipe that uses labels, and validation on a labelled "
            f"val split. Remove {format_option('patience')}."
        )
    if resume.config and resume.has_best_weights and not has_validation:
        raise UserError(
            f"Cannot resume {plan.run.path} without validation: it is evaluated with best.safetensors, which only "
            f"validation updates. Remove {format_option('validate_every', 0)}."
        )


def build_training_plan(
    pack: Pack, run: Run, options: Mapping[str, Any], distributed: DistributedContext, *, trust_code: bool = False
) -> TrainingPlan:
    """Resolve and validate a launch without writing anything. Every rank must call this.

    Args:
        pack: The training data.
        run: The output directory, which may hold a run to resume.
        options: The options of `ncd train` by name. A value of None selects the default.
        distributed: The ranks. Only rank 0 reads `run` and the run that `init` names.
        trust_code: Whether to import user code from the run that `init` names.
    """
    overrides = {name: value for name, value in options.items() if value is not None}
    resume = distributed.broadcast_from_main(lambda: _read_resume_state(run))
    with distributed.sync_errors():
        if resume.config:
            _restore_network_options(overrides, resume.config.settings)
        if "init" in overrides:
            if (init_run := Run(overrides["init"])).path.resolve() == run.path.resolve():
                raise UserError(
                    f"{format_option('init')} and {format_option('out')} are the same directory, {run.path}. "
                    f"Set {format_option('out')} to a new directory."
                )
            # A resumed run has its own copy of the options, and its parent may have been deleted.
            with broadcast_run(run if resume.config else init_run, distributed) as source_run:
                _inherit_options(overrides, source_run, trust_code)
        recipe, recipe_code = find_recipe(overrides.get(RECIPE_ROLE))
        validate_option_names(recipe, get_trainer_options(recipe), "pack", "out", "trust_code")
        trainer_config = pop_trainer_config(overrides, recipe)
        resolved = resolve_recipe(pack.family, overrides | {RECIPE_ROLE: recipe_code or recipe})
        _validate_trackers(trainer_config.trackers)

    # The rest may download a remote pack's columns, or wait for a rank that does.
    with distributed.abort_on_rank_failure(), install_signal_handler() as signals, signals.exit_immediately():
        check_pack_across_ranks(pack, distributed)
        code_hashes = {role: code.record.hash for role, code in resolved.code.items()}
        labels = " and ".join(format_option(role, code.record.label) for role, code in resolved.code.items())
        distributed.check_equal_across_ranks(
            f"The code of {labels or 'the recipe'}", code_hashes, "Copy the same files to every machine."
        )
        init = None if resume.config else resolved.settings.init
        parent = distributed.broadcast_from_main(lambda: _read_parent(init)) if init else None

        with distributed.sync_errors(), run_in_user_scope(resolved.code.values()):
            stored_precision = resume.config.settings.precision if resume.config else None
            precision = select_training_precision(resolved.settings.precision, distributed.device, stored_precision)
            settings = replace(resolved.settings, precision=precision)
            train_indices = select_training_indices(pack, settings, labels=resolved.recipe.labels)
            steps_per_epoch = len(train_indices) // settings.batch_size
            default_epochs = resolve_default(resolved.recipe.epochs, pack.family)
            plan = TrainingPlan(
                pack=pack,
                run=run,
                resolved=replace(resolved, settings=settings),
                trainer_config=trainer_config,
                train_indices=train_indices,
                validation_indices=_select_validation_indices(pack, settings, trainer_config),
                steps_per_epoch=steps_per_epoch,
                total_steps=trainer_config.get_total_steps(default_epochs, steps_per_epoch),
                is_resuming=resume.config is not None,
                parent=parent,
            )
            if resume.config:
                check_resumable(plan, resume.config)
            _check_validation(plan, resume)
    return plan
