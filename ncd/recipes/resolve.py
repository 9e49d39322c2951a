"""Resolve a user's options into a recipe, its settings and the user code that it needs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ncd.recipes.builtin import BUILTIN_RECIPES, DEFAULT_RECIPE
from ncd.recipes.options import Option, pop_options, resolve_default
from ncd.recipes.recipe import Recipe
from ncd.recipes.settings import COMMON_NAMES, COMMON_OPTIONS, RunSettings
from ncd.user_code.loading import UserCode, load_user_code, run_in_user_scope
from pipeline.errors import UserError, format_option
from pipeline.families import Family, validate_augmentations

if TYPE_CHECKING:
    import torch

    from ncd.recipes.solver import Solver

RECIPE_ROLE = "recipe"  # the role of user code that defines a recipe; every other role is the name of an option


@dataclass(frozen=True)
class ResolvedRecipe:
    """Everything needed to build a solver: the `recipe`, its `settings`, and the user's `code` by role."""

    recipe: Recipe
    settings: RunSettings
    code: Mapping[str, UserCode] = field(default_factory=dict)

    def build_solver(self, device: "torch.device") -> "Solver":
        """Return a solver on `device` whose weights depend only on the seed. The caller's random state is preserved."""
        from ncd.recipes.probe import create_probe_panels  # torch would slow `ncd --help`
        from ncd.recipes.solver import Solver
        from ncd.runtime.random_state import fork_random_state

        classes = {role: code.value for role, code in self.code.items() if role != RECIPE_ROLE}
        with fork_random_state(self.settings.seed, device), run_in_user_scope(self.code.values()):
            solver = self.recipe.solver(self.settings, **classes)
            cls = type(solver)
            if not isinstance(solver, Solver) or cls.loss is Solver.loss or cls.scores is Solver.scores:
                raise UserError(
                    f"Recipe {self.settings.recipe}: `solver` returned an instance of {cls.__name__}. Use a subclass "
                    "of ncd.recipes.solver.Solver that defines `loss` and `scores`."
                )
            solver.to(device)
            if self.code:
                solver.try_out(create_probe_panels(self.settings.image_size, device))
        return solver


def _get_option_names(options: Iterable[Option]) -> list[str]:
    return [name for option in options for name in (option.name, *option.aliases)]


def validate_option_names(recipe: Recipe, reserved_options: Iterable[Option], *reserved_names: str) -> None:
    """Raise `UserError` if `reserved_options` or `reserved_names` would shadow an option of `recipe`."""
    reserved = {*reserved_names, *_get_option_names(reserved_options)}
    if conflicts := [name for name in _get_option_names(recipe.options) if name in reserved]:
        raise UserError(f"Recipe {recipe.name} declares option {conflicts[0]}, which is reserved. Rename it.")


def find_recipe(source: str | Recipe | UserCode | None) -> tuple[Recipe, UserCode | None]:
    """Return the recipe that `source` specifies, and its user code unless it is built in. None is the default."""
    if source is None:
        return DEFAULT_RECIPE, None
    for name, recipe in BUILTIN_RECIPES.items():
        if source is recipe or source == name:
            return recipe, None
    flag = format_option(RECIPE_ROLE)
    if isinstance(source, str) and ":" not in source:
        raise UserError(f"Unknown {flag} {source!r}. Choose from {', '.join(BUILTIN_RECIPES)}, or pass FILE.py:Name.")
    code = load_user_code(source, RECIPE_ROLE, source.solver if isinstance(source, Recipe) else None)
    if not isinstance(code.value, Recipe):
        raise UserError(f"{flag} {code.record.label} is not a recipe. Pass an instance of ncd.recipes.Recipe.")
    validate_option_names(code.value, COMMON_OPTIONS, *COMMON_NAMES, "options")
    return code.value, code


def _create_unknown_option_error(name: str, recipe: Recipe) -> UserError:
    if owners := [other.name for other in BUILTIN_RECIPES.values() if name in _get_option_names(other.options)]:
        return UserError(
            f"{format_option(name)} belongs to the {' or '.join(owners)} recipe, but the recipe is {recipe.name}. "
            f"Remove it, or pass {format_option(RECIPE_ROLE, owners[0])}."
        )
    valid_names = ", ".join(option.name for option in (*COMMON_OPTIONS, *recipe.options))
    return UserError(f"Recipe {recipe.name} has no option {format_option(name)}. Valid options are {valid_names}.")


def resolve_recipe(family: Family, overrides: Mapping[str, Any], defaults_for: Family | None = None) -> ResolvedRecipe:
    """Apply the `overrides` that are not None to the recipe's defaults for `family`, or for `defaults_for` if set."""
    from pipeline.selection import Selection  # NumPy would slow `ncd --help`

    remaining = {name: value for name, value in overrides.items() if value is not None}
    recipe, recipe_code = find_recipe(remaining.pop(RECIPE_ROLE, None))
    common, recipe_overrides = pop_options(COMMON_OPTIONS, remaining), pop_options(recipe.options, remaining)
    if remaining:
        raise _create_unknown_option_error(next(iter(remaining)), recipe)

    code = {RECIPE_ROLE: recipe_code} if recipe_code else {}
    options = {}
    for option in recipe.options:
        value = recipe_overrides.get(option.name, resolve_default(option.default, defaults_for or family))
        if option.code and value is not None:
            code[option.name] = load_user_code(value, option.name)
            value = code[option.name].record.label
        options[option.name] = list(value) if isinstance(value, tuple) else value

    recipe = replace(recipe, **recipe.other_defaults(defaults_for or family, options))
    for name in ("image_size", "batch_size", "learning_rate", "smooth"):
        common.setdefault(name, resolve_default(getattr(recipe, name), defaults_for or family))

    selection = Selection.from_options(family, common.get("only", ()), common.get("without", ()))
    common |= {"only": selection.only, "without": selection.without}
    common["augment"] = validate_augmentations(common.get("augment", ()), family, labels=recipe.labels)
    name = recipe_code.record.label if recipe_code else recipe.name
    return ResolvedRecipe(recipe, RunSettings(name, family.name, **common, options=options), code)
