"""Data pipeline for Raven's Progressive Matrices: sources, packs and the loader. It works with any model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.errors import UserError
    from pipeline.loader import Batch, LabelledBatch, Loader
    from pipeline.pack.reader import Pack, open_pack
    from pipeline.problem import Problem

__all__ = ["Batch", "LabelledBatch", "Loader", "Pack", "Problem", "UserError", "open_pack"]


def __getattr__(name: str) -> Any:
    """Import `name` lazily. The loader is tried last: it imports torch, which takes seconds and packing never needs."""
    if name in __all__:
        for module_name in ("errors", "problem", "pack.reader", "loader"):
            if hasattr(module := import_module(f"pipeline.{module_name}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
