"""Group runs into table rows by everything that determines their weights except the seed, and label the rows."""

from collections.abc import Sequence
from dataclasses import replace

import xxhash

from ncd.runs.configuration import Attribute, describe_settings, describe_training
from ncd.runs.run import Run
from ncd.runs.schema import RunResult
from pipeline.errors import UserError

Attributes = tuple[Attribute, ...]  # the first is the recipe


def _format_label(row: Attributes, rows: Sequence[Attributes]) -> str:
    """Name the recipe of `row`, and every attribute that differs in another of `rows` with that recipe."""
    siblings, labels = [other for other in rows if other[0].label == row[0].label], []
    for attribute in row:
        others = rows if attribute.name == "data" else siblings
        if attribute.name == "annotations":  # shown only if nothing else differs, since data and selection change it
            others = [other for other in siblings if {item.name for item in set(other) ^ set(row)} <= {"annotations"}]
        if attribute.always_shown or any(attribute not in other for other in others):
            is_ambiguous = any(
                item.label == attribute.label and item != attribute for other in others for item in other
            )
            short_hash = xxhash.xxh3_64_hexdigest(attribute.value.encode())[:6]
            labels.append(f"{attribute.label} #{short_hash}" if is_ambiguous else attribute.label)
    return ", ".join(labels)


def _label_parents(row: Attributes, results: Sequence[RunResult]) -> Attributes:
    """Extend the label of `init`, which names the first parent, if the `results` of `row` have others."""
    suffix = " and other seeds" if len({result.init for result in results}) > 1 else ""
    return tuple(replace(item, label=item.label + suffix) if item.name == "init" else item for item in row)


def group_results(runs: Sequence[Run], results: Sequence[RunResult]) -> list[tuple[str, list[RunResult]]]:
    """Return the label and `results` of each row: `runs` with one name, or unnamed `runs` that differ only in seed."""
    rows: dict[str | Attributes, dict[tuple[int, str], RunResult]] = {}  # by the seed and the `init` weights
    caveats: dict[str, dict[str, None]] = {}  # by run name: labels that a name must not hide, such as "unfinished"
    for run, result in zip(runs, results, strict=True):
        config = run.read_config()
        training = list(describe_training(run, config, result.checkpoint, result.fingerprint))
        seed = config.settings.seed, config.hashes.get("init", "")
        row = rows.setdefault(config.name or (*describe_settings(run, config), *training), {})
        if seed in row:
            shared = f"name ({config.name})" if config.name else "settings"
            raise UserError(f"{run.path} and {row[seed].run} have the same {shared} and seed ({seed[0]}). Remove one.")
        row[seed] = result
        caveats.setdefault(config.name, {}).update({item.label: None for item in training if item.always_shown})
    rows = {key if isinstance(key, str) else _label_parents(key, list(row.values())): row for key, row in rows.items()}
    unnamed = [key for key in rows if not isinstance(key, str)]
    return [
        (", ".join([key, *caveats[key]]) if isinstance(key, str) else _format_label(key, unnamed), list(row.values()))
        for key, row in rows.items()
    ]
