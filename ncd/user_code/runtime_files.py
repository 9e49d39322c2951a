"""Find the user's files that no `import` statement in a source file names, by observing the running process.

These are the imports of a notebook, code that is loaded through `importlib` or `runpy`, and configuration files.
"""

import ast
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import xxhash

from ncd.user_code import sources

_IMPORT_FUNCTIONS = {"import_module", "__import__", "exec_module", "load_module", "run_module", "run_path", "exec"}
_NOT_IMPORTED_BY_USER = ("__main__", "__mp_main__", "_user_code_", "sitecustomize", "usercustomize")
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt")
_written_paths = set[Path]()  # outputs, such as logs, which change without changing the code
_trace_targets = ContextVar[tuple[set[Path], ...]]("trace_targets", default=())


@dataclass(frozen=True)
class RuntimeFile:
    path: str  # absolute, when it was recorded
    hash: str  # empty for a file that the code writes, which is not compared


def _is_dynamic_import(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef):  # the search path that it sets is unknown until it is called
        return any(isinstance(child, ast.Attribute) and ast.unparse(child) == "sys.path" for child in ast.walk(node))
    name = node.name if isinstance(node, ast.alias) else getattr(node, "attr", getattr(node, "id", None))
    return name in _IMPORT_FUNCTIONS


def has_dynamic_imports(files: Iterable[sources.SourceFile]) -> bool:
    """Return whether any of `files` may import a file that `collect_sources` cannot find."""
    return any(_is_dynamic_import(node) for file in files for node in ast.walk(file.tree))


def _is_called_by_user() -> bool:
    """Return False for a library's own files, such as those that torch.compile generates."""
    frame: FrameType | None = sys._getframe(2)
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return frame is not None and sources.is_user_namespace(frame.f_globals)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("exec", "open") and (targets := _trace_targets.get()):
        file = str(getattr(arguments[0], "co_filename", arguments[0]))
        if file.endswith(".py" if event == "exec" else _CONFIG_SUFFIXES) and _is_called_by_user():
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            for target in [_written_paths] if is_write else targets:
                target.add(Path(os.path.abspath(file)))


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)


@contextmanager
def trace_files(*targets: set[Path]) -> Iterator[None]:
    """Add each source file that user code executes, and each configuration file that it reads, to all `targets`."""
    if targets:
        _install_audit_hook()
    token = _trace_targets.set(targets)
    try:
        yield
    finally:
        _trace_targets.reset(token)


def hash_file(path: Path) -> str:
    """Hash `path`, ignoring the formatting of JSON and source code, and otherwise blank lines and trailing spaces."""
    if path.suffix == ".py":
        return sources.hash_sources("", [sources.read_source(path)])
    content = path.read_bytes()
    with suppress(ValueError):
        content = json.dumps(json.loads(content)).encode()
    return xxhash.xxh3_128_hexdigest(b"\n".join(filter(None, map(bytes.rstrip, content.splitlines()))))


def list_written_files() -> dict[str, RuntimeFile]:
    """Return a record of each file that user code has written in this process, and that a later launch may read."""
    return {str(path): RuntimeFile(str(path), "") for path in sorted(_written_paths)}


def list_loaded_modules() -> dict[str, Path]:
    """Return the source files of this process's user modules, by import path."""
    files = {}
    for name, module in list(sys.modules.items()):
        namespace = getattr(module, "__dict__", {})
        is_imported = namespace.get("__name__") == name and not name.startswith(_NOT_IMPORTED_BY_USER)
        if is_imported and sources.is_user_namespace(namespace) and (location := sources.locate_module(name)):
            files[str(location[1])] = location[0] / location[1]
    return {import_path: path for import_path, path in files.items() if path.suffix == ".py"}


def list_runtime_files(traced_paths: set[Path], *, is_dynamic: bool) -> dict[str, Path]:
    """Return the configuration files in `traced_paths` and, if `is_dynamic`, all loaded user code, by import path."""
    files = list_loaded_modules() if is_dynamic else {}
    roots = [Path(os.path.abspath(entry)) for entry in sys.path]
    for path in sorted(traced_paths - _written_paths - set(files.values())):
        if (is_dynamic or path.suffix != ".py") and path.is_file() and not sources.is_library("", path):
            import_paths = (path.relative_to(root) for root in roots if path.is_relative_to(root))
            files[str(next(import_paths, Path("_external", *path.parts[1:])))] = path
    return files


def list_changed_files(recorded: dict[str, RuntimeFile], traced_paths: set[Path]) -> list[str]:
    """Name the `recorded` files whose content has changed, and the configuration files in `traced_paths` that are new.

    A missing file is not a change: code that needs it raises its own error.
    """
    inputs = {import_path: file for import_path, file in recorded.items() if file.hash}
    if not inputs:
        return []
    outputs = {Path(file.path) for file in recorded.values() if not file.hash}
    current, changed = list_runtime_files(traced_paths - outputs, is_dynamic=False), []
    loaded = list_loaded_modules() | current
    for import_path, file in inputs.items():
        search_path = sys.path if import_path.endswith(".py") else []
        candidates = (loaded.get(import_path), *(Path(entry, import_path) for entry in search_path), Path(file.path))
        path = next((path for path in candidates if path and path.is_file()), None)
        if path and hash_file(path) != file.hash:
            changed.append(import_path)
    hashes = {file.hash for file in inputs.values()}
    return sorted({*changed, *(name for name, path in current.items() if hash_file(path) not in hashes)})
