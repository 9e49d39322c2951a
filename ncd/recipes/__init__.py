"""Training recipes. A user's recipe needs `Recipe`, `Option` and `ncd.recipes.solver.Solver`, which imports torch."""

from ncd.recipes.options import Option
from ncd.recipes.recipe import Recipe

__all__ = ["Option", "Recipe"]
