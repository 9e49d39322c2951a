"""Train, evaluate and compare solvers of Raven's Progressive Matrices, built-in or user-defined."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ncd.api import evaluate, fit, load

__all__ = ["evaluate", "fit", "load"]


def __getattr__(name: str) -> Any:
    """Import the API on first use: it needs torch, which takes seconds to import and which most commands do not use."""
    if name not in __all__:
        raise AttributeError(f"module 'ncd' has no attribute {name!r}")
    return getattr(import_module("ncd.api"), name)
