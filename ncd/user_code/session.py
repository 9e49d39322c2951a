"""Describe a class from a notebook or a function, which no file determines, as source text that can be hashed."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

import xxhash

from ncd.user_code import sources


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in (bool, int, float, str)


def _format_constant(value: Any) -> str:
    """Hash any text in `value`, which may be a credential."""
    text = repr(value)
    return f"<hash {xxhash.xxh3_64_hexdigest(text.encode())}>" if "'" in text else text


def _get_outer_variables(function: FunctionType, tree: ast.Module, *, include_globals: bool) -> dict[str, Any]:
    """Return the outer variables that `function`, whose source is `tree`, reads and does not assign."""
    references = inspect.getclosurevars(function)
    variables = {**(references.globals if include_globals else {}), **references.nonlocals}
    assigned = {name for node in ast.walk(tree) if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    return {name: variables[name] for name in sorted(variables.keys() - assigned)}


def describe_definitions(definitions: Iterable[Any]) -> tuple[sources.SourceFile, bool]:
    """Describe the user's classes and functions in `definitions`, and those that they refer to.

    Return the constants that they read and the source of those without a file, and whether any has no file.
    """
    pending, visited, lines, has_notebook_code = list(definitions), set(), [], False
    while pending:
        definition, variables = pending.pop(), {}
        if not isinstance(definition, type | FunctionType) or definition in visited:
            continue
        visited.add(definition)
        if isinstance(definition, type):
            pending += definition.__bases__
            if sources.is_user_namespace(getattr(sys.modules.get(definition.__module__), "__dict__", {})):
                variables = {key: value for key, value in vars(definition).items() if key[0] != "_" or callable(value)}
        elif sources.is_user_namespace(definition.__globals__):
            is_notebook = not sources.has_source_file(definition.__globals__)
            has_notebook_code |= is_notebook
            with suppress(OSError, SyntaxError, ValueError):  # standard input and `exec` leave no source
                tree = ast.parse(textwrap.dedent(inspect.getsource(definition)))
                lines += [ast.unparse(tree)] if is_notebook else []
                variables = _get_outer_variables(definition, tree, include_globals=is_notebook)
        lines += [f"{name} = {_format_constant(value)}" for name, value in variables.items() if _is_constant(value)]
        pending += variables.values()
    text = "\n".join(lines)
    return sources.SourceFile(f"{text}\n".encode(), ast.Module([ast.Expr(ast.Constant(text))], [])), has_notebook_code
