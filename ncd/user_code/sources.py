"""Static analysis of user code: the statements and files that a definition depends on. Nothing here executes them."""

import ast
import hashlib
import symtable
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

PROJECT_PACKAGES = ("ncd", "pipeline")
SITE_DIRECTORIES = ("site-packages", "dist-packages")
_STDLIB_DIRECTORY = sysconfig.get_path("stdlib")


class SourceFile(NamedTuple):
    content: bytes
    tree: ast.Module  # for a script, only the statements that the definition depends on


def _find_referenced_globals(scope: symtable.SymbolTable) -> set[str]:
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return names.union(*map(_find_referenced_globals, scope.get_children()))


def _find_mutated_names(statement: ast.stmt) -> set[str]:
    """Return the root name of `SIZES["a"] = 1` or `LAYERS.append(2)`, also inside a branch or a loop."""
    if isinstance(statement, ast.If | ast.For | ast.While | ast.With):
        return set().union(*map(_find_mutated_names, (*statement.body, *getattr(statement, "orelse", ()))))
    nodes: list[ast.expr] = []
    if isinstance(statement, ast.Assign):
        nodes = statement.targets
    elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        nodes = [statement.value.func]
    names = set()
    for node in nodes:
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
            if isinstance(node, ast.Name):
                names.add(node.id)
    return names


def _is_future_or_star_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and (node.module == "__future__" or node.names[0].name == "*")


def select_statements(script: ast.Module, names: Collection[str]) -> ast.Module:
    """Return the statements of `script` that the global `names` depend on, so that loading skips its training code."""
    statements = [node for node in script.body if not _is_future_or_star_import(node)]
    scopes = {node: symtable.symtable(ast.unparse(node), "script", "exec") for node in statements}
    symbols = [symbol for scope in scopes.values() for symbol in scope.get_symbols()]
    imported = {symbol.get_name() for symbol in symbols if symbol.is_imported()}
    written_names = {
        node: {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
        | (_find_mutated_names(node) - imported)
        for node, scope in scopes.items()
    }
    required, selected = set(names), set[ast.stmt]()
    while added := {node for node in statements if written_names[node] & required} - selected:
        selected |= added
        required.update(*(_find_referenced_globals(scopes[node]) for node in added))
    return ast.Module([node for node in script.body if node in selected or _is_future_or_star_import(node)], [])


@cache
def _parse_source(content: bytes) -> ast.Module:
    try:
        return ast.parse(content)
    except SyntaxError:  # the import may never execute; if it does, it reports the error
        return ast.Module([ast.Expr(ast.Constant(content))], [])


def read_source(path: Path, names: Collection[str] = ()) -> SourceFile:
    """Read and parse `path`. If `names` are given, keep only the statements that they depend on."""
    content = path.read_bytes()
    return SourceFile(content, select_statements(_parse_source(content), names) if names else _parse_source(content))


def hash_sources(name: str, files: Iterable[SourceFile]) -> str:
    """Hash `name` and `files`, ignoring comments and formatting."""
    return hashlib.sha256(repr((name, *(ast.unparse(file.tree) for file in files))).encode()).hexdigest()[:32]


def locate_module(module_name: str) -> tuple[Path, Path] | None:
    """Return the import root of an imported module and its file relative to that root, or None if it has no file."""
    path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "").absolute()
    if not path.is_file():
        return None
    root = path.parents[min(module_name.count(".") + (path.name == "__init__.py"), len(path.parents) - 1)]
    return root, path.relative_to(root)


def _iter_imports(tree: ast.Module, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the name, split at its dots, of every module that `tree` may import from within `package`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = package[: len(package) + 1 - node.level] if node.level else ()
            module = (*prefix, *filter(None, (node.module or "").split(".")))
            yield from ((*module, alias.name) for alias in node.names)


def is_library(package: str, path: Path) -> bool:
    """Return whether the top-level `package` at `path` is installed, or belongs to Python or to this project."""
    return (
        package in (*PROJECT_PACKAGES, *sys.stdlib_module_names)
        or any(part in SITE_DIRECTORIES for part in path.parts)
        or path.is_relative_to(_STDLIB_DIRECTORY)
        or any(path.parent.glob("*.dist-info"))  # `pip install --target`
        or any(path.glob("*.so"))  # a source build, such as PyTorch's, which cannot be imported from a snapshot
    )


def has_source_file(namespace: Mapping[str, Any]) -> bool:
    """Return whether the module with the globals `namespace` has a file, which a notebook has not."""
    return Path(namespace.get("__file__") or "").is_file()


def is_user_namespace(namespace: Mapping[str, Any]) -> bool:
    """Return whether the globals `namespace` belong to a notebook, or to a file that is not part of a library."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if not isinstance(file, str) or not Path(file).is_absolute():
        return name.partition(".")[0] not in (*PROJECT_PACKAGES, *sys.stdlib_module_names, "torch")
    return _is_user_file(name, Path(file))


@cache
def _is_user_file(module_name: str, path: Path) -> bool:
    depth = module_name.count(".") + (path.name == "__init__.py")
    return not is_library(module_name.partition(".")[0], [path, *path.parents][min(depth, len(path.parents))])


def _find_external_roots(package: str, root: Path) -> list[Path]:
    """Return the directories from which Python imports `package`, unless it is a library or `root` provides it."""
    if not (root / f"{package}.py").is_file() and not (root / package / "__init__.py").is_file():
        with suppress(ImportError, ValueError):  # ValueError: a module without a spec, such as `__main__`
            if spec := find_spec(package):
                paths = spec.submodule_search_locations or filter(None, [spec.origin])
                return [path.parent for path in map(Path, paths) if not is_library(package, path)]
    return []


def collect_sources(
    root: Path, file: Path, names: Collection[str] = (), *, external: bool = True
) -> dict[Path, SourceFile]:
    """Return `file` and then, sorted, the user files that it imports transitively, each by its import path.

    `file` is relative to `root`, and `names` is as in `read_source`. Unless `external`, only `root` is searched.
    """
    sources, pending = {file: read_source(root / file, names)}, [file]
    while pending:
        importer = pending.pop()
        for parts in {importer.parent.parts, *_iter_imports(sources[importer].tree, importer.parent.parts)}:
            if not parts or parts[0] in PROJECT_PACKAGES:
                continue
            prefixes = [Path(*parts[: length + 1]) for length in range(len(parts))]
            modules = [path for prefix in prefixes for path in (prefix / "__init__.py", prefix.with_suffix(".py"))]
            for directory in (root, *(_find_external_roots(parts[0], root) if external else ())):
                for module in modules:
                    if module not in sources and (directory / module).is_file():
                        sources[module] = read_source(directory / module)
                        pending.append(module)
    return {path: sources[path] for path in (file, *sorted(sources))}


def imports_parent_package(root: Path, file: Path) -> bool:
    """Return whether `file`, relative to `root`, imports from its package, as `from .blocks import X` does."""
    package, tree = file.parent.parts, read_source(root / file).tree
    return bool(package) and any(parts[0] == package[0] and len(parts) > 1 for parts in _iter_imports(tree, package))
