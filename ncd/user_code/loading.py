"""Import a user's class or recipe from its source or from a run's snapshot, and report its exceptions."""

import ast
import importlib
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Literal

from ncd.user_code import sources
from ncd.user_code.runtime_files import has_dynamic_imports, trace_files
from ncd.user_code.session import describe_definitions
from pipeline.errors import UserError, format_option

# file: executed completely. script: only the statements that the definition depends on are executed.
# module: imported by name from the snapshot. installed: imported by name from the environment.
# session: defined in a notebook or a function, so it cannot be imported.
Origin = Literal["file", "script", "module", "installed", "session"]
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_SESSION_FILE = Path("session.txt")
_training_error = ContextVar("training_error", default="")  # set while user code is being imported


@dataclass(frozen=True)
class CodeRecord:
    """What config.json stores about user code. Its hashes ignore comments and formatting."""

    origin: Origin
    place: str  # the file name or the module name
    name: str
    hash: str  # of `name` and all files
    files: dict[str, str] | None = None  # the hash of each file; None in runs that hashed only one directory

    @property
    def label(self) -> str:
        return f"{self.place}:{self.name}"

    def format_load_hint(self, role: str) -> str:
        return f"In Python, pass the object that was trained: ncd.load(run, {role}={self.name})."


@dataclass(frozen=True)
class UserCode:
    """A user's class or recipe (`value`), with its record and the contents of its source `files`."""

    value: Any
    record: CodeRecord
    files: dict[str, bytes]
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext  # resolves its imports to `files`
    importable: bool = True  # whether importing `files` in another process reproduces `value`
    local_hash: str = ""  # `record.hash` without the files from other directories
    is_dynamic: bool = False  # whether it may import user files that are not in `files`
    traced_paths: set[Path] = field(default_factory=set)  # filled by `trace_files`


def _format_exception(label: str, files: Iterable[str], error: BaseException) -> str:
    """Describe `error`, with the innermost line of its traceback that is in one of `files`."""
    names, location = {Path(file).name for file in files}, ""
    for frame in traceback.extract_tb(error.__traceback__):
        if Path(frame.filename).name in names and _PACKAGE_DIRECTORY not in Path(frame.filename).parents:
            location = f" in {frame.filename}, line {frame.lineno}"
    return f"{label} raised {type(error).__name__}{location} ({str(error).rstrip('.')})."


@contextmanager
def _guard_import(label: str, files: Iterable[str], hint: str) -> Iterator[None]:
    """Hide the command's arguments from imported code, forbid training, and restore the random state afterwards."""
    import torch  # a top-level import would slow `ncd --help`

    from ncd.runtime.random_state import fork_random_state

    arguments, sys.argv = sys.argv, sys.argv[:1]
    token = _training_error.set(f"{label} calls ncd.fit at import time. Move the class to a separate file. {hint}")
    try:
        with fork_random_state(0, torch.device("cpu")):
            yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{_format_exception(label, files, error)} {hint}") from error
    finally:
        sys.argv = arguments
        _training_error.reset(token)


def check_not_importing() -> None:
    """Raise `UserError` if user code is being imported, which must not start a training run."""
    if message := _training_error.get():
        raise UserError(message)


@contextmanager
def run_in_user_scope(codes: Collection[UserCode]) -> Iterator[None]:
    """Enter the import scopes of `codes`, and convert exceptions to `UserError`. Do nothing if `codes` is empty."""
    try:
        with ExitStack() as stack, trace_files(*(code.traced_paths for code in codes)):
            for code in codes:
                stack.enter_context(code.scope())
            yield
    except Exception as error:
        if not codes or isinstance(error, UserError | OSError):
            raise
        label = " with ".join(code.record.label for code in codes)
        message = _format_exception(label, (file for code in codes for file in code.files), error)
        raise UserError(f"{message} Fix that code, or an option such as {format_option('image_size')}.") from error


def _execute_file(path: Path, names: Collection[str] = ()) -> ModuleType:
    """Execute `path`, or its statements that `names` depend on. The module name is unique, as runs share file names."""
    tree = ast.parse(path.read_bytes(), path)
    module = ModuleType(f"_user_code_{len(sys.modules)}_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    tree = sources.select_statements(tree, names) if names else tree
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return module


def _create_code(value: Any, origin: Origin, place: str, name: str, files: dict[Path, sources.SourceFile]) -> UserCode:
    hashes = {str(path): sources.hash_sources("", [file]) for path, file in files.items()}
    record = CodeRecord(origin, place, name, sources.hash_sources(name, files.values()), hashes)
    contents = {str(path): file.content for path, file in files.items()}
    return UserCode(value, record, contents, is_dynamic=origin != "installed" and has_dynamic_imports(files.values()))


def _is_importable_from_script(value: Any, script: ast.Module) -> bool:
    """Return False for a class that a function created, or that depends on a statement that trains."""
    executed = [node for node in script.body if not isinstance(node, ast.ClassDef | ast.FunctionDef)]
    is_local = "<locals>" in getattr(getattr(value, "solver", value), "__qualname__", "")
    return not is_local and not any("fit(" in ast.unparse(node) for node in executed)


def _read_file_code(value: Any, origin: Origin, place: str, name: str, root: Path, file: Path) -> UserCode:
    if origin == "installed":
        return _create_code(value, origin, place, name, {file: sources.read_source(root / file)})
    collect = partial(sources.collect_sources, root, file, name.split(".")[:1] if origin == "script" else ())
    files = collect()
    return replace(
        _create_code(value, origin, place, name, files),
        importable=origin != "script" or _is_importable_from_script(value, files[file].tree),
        local_hash=sources.hash_sources(name, collect(external=False).values()),
    )


@cache  # a file may be edited while a loop keeps training the class that was imported from it
def _read_module_code(value: Any, module_name: str, name: str, root: Path, file: Path) -> UserCode:
    if module_name == "__main__":
        return _read_file_code(value, "script", file.name, name, root, file)
    is_installed = root.name in sources.SITE_DIRECTORIES or file.parts[0] in sources.PROJECT_PACKAGES
    return _read_file_code(value, "installed" if is_installed else "module", module_name, name, root, file)


def _read_session_code(value: Any, factory: Any) -> UserCode:
    """Record the files that define `factory`, its base classes and the functions of `value`, and their constants."""
    names_by_module: dict[str, set[str]] = {}
    definitions = [*getattr(factory, "__mro__", [factory]), *vars(value).values()]
    for definition in definitions:
        if isinstance(definition, type | FunctionType):
            names_by_module.setdefault(definition.__module__ or "", set()).add(definition.__qualname__.split(".")[0])
    files: dict[Path, sources.SourceFile] = {}
    for module_name, names in names_by_module.items():
        if location := sources.locate_module(module_name):
            root, file = location
            if not sources.is_library(module_name.partition(".")[0], root / file.parts[0]):
                files |= sources.collect_sources(root, file, names if module_name == "__main__" else ())
    name = value.__name__ if isinstance(value, type) else value.name
    files[_SESSION_FILE], has_notebook_code = describe_definitions(definitions)
    code = _create_code(value, "session", "session", name, files)
    return replace(code, importable=False, is_dynamic=code.is_dynamic or has_notebook_code)


def _prepare_imports(path: Path) -> None:
    """Put the directory of `path` first on `sys.path`, and unload its imports: another file's may have their names."""
    sys.path[:] = [str(path.parent), *(entry for entry in sys.path if entry != str(path.parent))]
    importlib.invalidate_caches()
    _, *imported_files = sources.collect_sources(path.parent, Path(path.name))
    for name in {".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in imported_files}:
        if (package := name.partition(".")[0]) not in sys.stdlib_module_names:
            sys.modules.pop(name, None)
            sys.modules.pop(package, None)


def _import_reference(reference: str, role: str) -> UserCode:
    target, _, name = reference.rpartition(":")
    cwd, path = Path.cwd(), Path(target).expanduser().absolute() if target.endswith(".py") else None
    if not target or not name:
        raise UserError(f"Invalid {format_option(role)} {reference!r}. Use FILE.py:Name or package.module:Name.")
    if path and not path.is_file():
        raise UserError(f"{format_option(role)} names {target}, which is not a file. Check the path.")
    module_name, file_names = target, [target, f"{target.rpartition('.')[2]}.py"]
    with _guard_import(f"Importing {target}", file_names, f"Fix the code, or pass another {format_option(role)}."):
        if path and path.is_relative_to(cwd) and sources.imports_parent_package(cwd, path.relative_to(cwd)):
            module_name, path = ".".join(path.relative_to(cwd).with_suffix("").parts), None
        if path:
            _prepare_imports(path)
        elif str(cwd) not in sys.path:  # as `python -m` does
            sys.path.insert(0, str(cwd))
        with trace_files(traced_paths := set[Path]()):
            module = _execute_file(path) if path else importlib.import_module(module_name)
    if not hasattr(module, name.partition(".")[0]):
        names = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise UserError(f"{target} does not define {name}. Set {format_option(role)} to one of its names: {names}.")
    value = attrgetter(name)(module)
    if path:
        code = _read_file_code(value, "file", path.name, name, path.parent, Path(path.name))
    elif location := sources.locate_module(module.__name__):
        code = _read_module_code(value, module.__name__, name, *location)
    else:
        raise UserError(f"Module {target} has no source file. Set {format_option(role)} to FILE.py:{name}.")
    code.traced_paths.update(traced_paths)
    return code


def _copy_trace(code: UserCode) -> UserCode:
    """Keep the files that one run reads out of the cached `code`, which later runs share."""
    return replace(code, traced_paths=set(code.traced_paths))


def load_user_code(choice: Any, role: str, factory: Any = None) -> UserCode:
    """Load `choice` for the option `role`: "FILE.py:Name", "module:Name", a class, or a recipe of solver `factory`."""
    if isinstance(choice, UserCode):
        return choice
    if isinstance(choice, str):
        return _copy_trace(_import_reference(choice, role))
    if factory is None and not isinstance(choice, type):
        raise UserError(
            f"{format_option(role)} is an instance of {type(choice).__name__}. Pass the class itself, which a run "
            "instantiates without arguments. To bind arguments, write a subclass."
        )
    for module_name in (getattr(factory or choice, "__module__", ""), "__main__"):
        if location := sources.locate_module(module_name):
            for name, value in vars(sys.modules[module_name]).items():
                if value is choice:
                    return _copy_trace(_read_module_code(choice, module_name, name, *location))
    return _read_session_code(choice, factory or choice)


@contextmanager
def _import_from_snapshot(directory: Path, snapshot_modules: dict[str, ModuleType], names: set[str]) -> Iterator[None]:
    """Resolve the top-level `names` to `directory`. Its modules wait in `snapshot_modules` between calls."""

    def pop_modules() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}

    previous = pop_modules(), list(sys.path), sys.dont_write_bytecode
    sys.modules.update(snapshot_modules)
    sys.path.insert(0, str(directory))
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        snapshot_modules.update(pop_modules())
        process_modules, sys.path[:], sys.dont_write_bytecode = previous
        sys.modules.update(process_modules)


def import_snapshot(directory: Path, record: CodeRecord, role: str) -> UserCode:
    """Import `record`, a run's code for `role`, from `directory`. The caller must have checked `trust_code`."""
    hint = record.format_load_hint(role)
    if record.origin == "session":
        raise UserError(f"Cannot import {record.name}: it was defined in a notebook or a function. {hint}")
    files = {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*.py")}
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext
    if record.origin != "installed":
        names = {path.stem for path in directory.iterdir()} - sys.stdlib_module_names
        scope = partial(_import_from_snapshot, directory.absolute(), {}, names)
    importlib.invalidate_caches()
    with _guard_import(f"The snapshot of {record.label} in {directory}", files, hint), scope():
        if record.origin in ("installed", "module"):
            module = importlib.import_module(record.place)
        else:
            global_names = record.name.split(".")[:1] if record.origin == "script" else ()
            module = _execute_file(directory / record.place, global_names)
        return UserCode(attrgetter(record.name)(module), record, files, scope if len(files) > 1 else nullcontext)
