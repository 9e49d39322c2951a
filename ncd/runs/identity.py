"""A run's identity: its settings, the user's files, and the printed form of the user's network.

A run resumes only if all three are unchanged. Built-in code is excluded, so that runs outlive a release.
"""

import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from ncd.recipes import Recipe
from ncd.recipes.builtin import BUILTIN_RECIPES
from ncd.recipes.resolve import ResolvedRecipe
from ncd.runs.run import Run
from ncd.runs.schema import RunConfig
from ncd.user_code.loading import CodeRecord, UserCode, import_snapshot
from ncd.user_code.runtime_files import (
    RuntimeFile,
    hash_file,
    list_changed_files,
    list_runtime_files,
    list_written_files,
)
from pipeline.atomic_io import write_bytes
from pipeline.errors import UserError, format_option

if TYPE_CHECKING:
    from ncd.recipes.solver import Solver

_PROCESS_DEPENDENT_TEXT = re.compile(
    r"(?:(?<=<)|(?<=<class '))(?:\w+\.)+|_user_code_\d+_"  # module names, which depend on how a file was imported
    r"| at 0x[0-9a-fA-F]+|, device='\w+:\d+'| \(cuda:\d+\)"  # memory addresses and devices
)
# A class from a notebook or a function cannot be imported, so each process keeps the code that it has trained.
_trained_code: dict[tuple[Path, str], UserCode] = {}


def _format_network(solver: "Solver") -> list[str]:
    text = _PROCESS_DEPENDENT_TEXT.sub("", repr(solver.network()))
    # The order of a set's elements depends on the process's hash seed.
    return re.sub(r"(?<=\{)[^{}\n]+(?=\})", lambda match: ", ".join(sorted(match[0].split(", "))), text).splitlines()


def compute_identity(resolved: ResolvedRecipe, solver: "Solver") -> dict[str, Any]:
    """Return the `RunConfig` fields that identify a new run of `resolved`.

    `solver` must be newly built, with no weights loaded, because a module may print the value of a parameter.
    """
    network = _format_network(solver) if resolved.code else []
    shapes = [tuple(parameter.shape) for parameter in (*solver.parameters(), *solver.buffers())]
    return {
        "settings": resolved.settings,
        "code": {role: code.record for role, code in resolved.code.items()},
        "network": network,
        "importable": all(code.importable for code in resolved.code.values()),
        "hashes": {
            role: xxhash.xxh3_128_hexdigest(ascii((code.record.hash, network, shapes)).encode())
            for role, code in resolved.code.items()
        },
    }


def _matches_record(code: UserCode, record: CodeRecord) -> bool:
    if record.files is not None:
        return record.hash == code.record.hash
    if record.origin == "session":  # its hash is of bytecode, so only the weights' shapes and the probe can be checked
        return record.name == code.record.name
    return record.hash in (code.record.hash, code.local_hash)


def _format_code_difference(stored: CodeRecord, current: CodeRecord, snapshot_directory: Path) -> str:
    old, new = stored.files or {}, current.files or {}
    changed_files = [file for file in old | new if old.get(file) != new.get(file)] if old else []
    detail = f" (changed: {', '.join(changed_files)})" if changed_files else ""
    return f"the code of {current.label} differs from the run's snapshot in {snapshot_directory}{detail}"


def _format_setting(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ", ".join(map(str, value)) or "none"
    return "none" if value is None else str(value)


def list_differences(run: Run, config: RunConfig, resolved: ResolvedRecipe, solver: "Solver | None") -> list[str]:
    """Describe every difference between `resolved` and `config`, the record of `run`, that forbids resuming.

    `solver` must be newly built, as in `compute_identity`. If it is None, only settings and source are compared.
    """
    stored, differences = resolved.recipe.fill_defaults(config.settings).to_dict(), []
    for name, value in resolved.settings.to_dict().items():
        if name in config.code and name in resolved.code:  # code is compared by content, not by path
            record, code = config.code[name], resolved.code[name]
            if not _matches_record(code, record):
                differences.append(_format_code_difference(record, code.record, run.code_path / name))
        elif stored[name] != value:
            old, new = _format_setting(stored[name]), _format_setting(value)
            differences.append(f"{name.replace('_', '-')} was {old} and is now {new}")
    traced_paths = {path for code in resolved.code.values() for path in code.traced_paths}
    if solver is not None and (changed_files := list_changed_files(config.runtime_files, traced_paths)):
        differences.append(f"the code loads files that differ from the run's (changed: {', '.join(changed_files)})")
    if solver is not None and config.network:
        for number, (old, new) in enumerate(zip_longest(config.network, _format_network(solver), fillvalue=""), 1):
            if old != new:
                return [
                    *differences,
                    f"line {number} of the printed network was `{old.strip()}` and is now `{new.strip()}`",
                ]
    return differences


def copy_code(run: Run, code: Mapping[str, UserCode]) -> None:
    """Write the snapshot of `code`, by role, into `run`."""
    shutil.rmtree(run.code_path, ignore_errors=True)  # left by an earlier launch that saved no weights
    for role, user_code in code.items():
        for name, content in user_code.files.items():
            write_bytes(run.code_path / role / name, content)


def record_runtime_files(run: Run, code: Mapping[str, UserCode]) -> None:
    """Record in `run` the files that `code`, by role, has loaded while running. Only source files are copied."""
    if not code:
        return
    config = run.read_config()
    files = list_written_files() | config.runtime_files
    for role, user_code in code.items():
        known = {*files, *(file.path for file in files.values()), *(config.code[role].files or user_code.files)}
        for import_path, path in list_runtime_files(user_code.traced_paths, is_dynamic=user_code.is_dynamic).items():
            if known.isdisjoint((import_path, str(path))):
                files[import_path] = RuntimeFile(str(path), hash_file(path))
                if path.suffix == ".py":
                    write_bytes(run.code_path / role / import_path, path.read_bytes())
    if files != config.runtime_files:
        run.write_config(replace(config, runtime_files=files))


def remember_code(run: Run, code: Mapping[str, UserCode]) -> None:
    """Make `load_stored_code` return `code`, by role, for `run` in this process."""
    _trained_code.update({(run.path.resolve(), role): user_code for role, user_code in code.items()})


def load_stored_code(run: Run, role: str, *, trust_code: bool) -> UserCode:
    """Return the user code of `run` for `role`. Importing it requires `trust_code`."""
    record, directory = run.read_config().code[role], run.code_path / role
    if not trust_code:
        raise UserError(
            f"Loading {run.path} imports {record.label}, which can execute arbitrary code. "
            f"Review the snapshot in {directory}, then pass {format_option('trust_code', True)}."
        )
    code = _trained_code.get((run.path.resolve(), role))
    return code if code and _matches_record(code, record) else import_snapshot(directory, record, role)


def get_builtin_recipe(run: Run) -> Recipe:
    """Return the built-in recipe that `run` names. A name that looks like a file or a module is never imported."""
    name = run.read_config().settings.recipe
    if name not in BUILTIN_RECIPES:
        raise UserError(f"{run.path} uses the recipe {name}, which this release does not have. Upgrade ncd-rpm.")
    return BUILTIN_RECIPES[name]
