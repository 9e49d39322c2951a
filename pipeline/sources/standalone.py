"""A reader for one npz file outside a pack, to render or solve. It requires no split or naming convention."""

from typing import NamedTuple

from pipeline.errors import UserError
from pipeline.families import FAMILIES
from pipeline.problem import Pixels
from pipeline.remote.url import Location
from pipeline.sources.decode import FAMILY_BY_COLUMN_COUNT, read_configuration, read_panels, read_rules, read_target
from pipeline.sources.discovery import open_npz


class StandaloneProblem(NamedTuple):
    panels: Pixels  # [16, S, S]
    target: int | None
    rules: list[str]  # one description per rule
    family: str | None  # None if the file has no rule matrix


def read_standalone_problem(file: Location) -> StandaloneProblem:
    """Read the problem in `file`, the path or URL of an npz file."""
    try:
        arrays = open_npz(file)
        panels, target, rules = read_panels(arrays), read_target(arrays), read_rules(arrays)
        group = read_configuration(arrays)
    except UserError as error:
        if str(file) in str(error):  # the message of a failed request already has the URL and a fix
            raise
        raise UserError(f"{file}: {str(error).rstrip('.')}. Pass a PGM or RAVEN npz file.") from None
    if rules is None:
        return StandaloneProblem(panels, target, [], None)
    family = FAMILIES[FAMILY_BY_COLUMN_COUNT[rules.shape[1]]]
    descriptions = family.describe_rules(rules, group or file.absolute().parent.name)
    return StandaloneProblem(panels, target, descriptions, family.name)
