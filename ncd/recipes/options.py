"""Options, declared once for the command line, TOML files and the Python API."""

import math
import operator
import os
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

from pipeline.errors import UserError, format_option
from pipeline.families import FAMILIES, Family

_VALUE_TYPES: dict[type, tuple[Any, str]] = {  # the accepted class, and its description in error messages
    bool: (bool, "true or false"),
    int: (Integral, "an integer"),
    float: (Real, "a finite number"),
    str: (str, "a string"),
}


def resolve_default(default: Any, family: Family) -> Any:
    """Return `default(family)` if `default` is callable, and otherwise `default`."""
    return default(family) if callable(default) else default


@dataclass(frozen=True)
class Option:
    """A setting that is a command-line flag, a TOML key and a Python keyword argument.

    Args:
        name: The keyword, such as `weight_decay`, from which the flag `--weight-decay` is derived.
        default: A value, or a function from the dataset family to a value.
        help: The text in `--help`.
        kind: bool, int, float or str. If omitted, it is the type of `default`, or str if that is None.
        choices: The allowed strings.
        at_least, above, at_most, below: Bounds on the value: >=, >, <= and <.
        many: Whether the option is repeatable. Its value is then a sequence.
        aliases: Alternative names.
        opposite: The flag that sets a bool option to false, instead of `--no-NAME`.
        code: Whether the value names a user's class. The run copies its source, and the solver receives it as `name`.
        file: Whether the value may be a file path. The file's checksum is then part of the run's identity.
        inherited: Whether the option defines the network, so that fine-tuning takes it from the `init` run.
    """

    name: str
    default: bool | int | float | str | Callable[[Family], Any] | None = None
    help: str = ""
    _: KW_ONLY
    kind: type | None = None
    choices: tuple[str, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    many: bool = False
    aliases: tuple[str, ...] = ()
    opposite: str = ""
    code: bool = False
    file: bool = False
    inherited: bool = False

    @property
    def value_type(self) -> type:
        if self.kind or self.default is None:
            return self.kind or str
        return type(resolve_default(self.default, next(iter(FAMILIES.values()))))

    def validate_value(self, value: Any) -> Any:
        """Return `value` converted to the stored type, or raise `UserError` if it is invalid."""
        if not self.many:
            return self._validate_scalar(value)
        is_sequence = isinstance(value, Iterable) and not isinstance(value, str)
        return tuple(map(self._validate_scalar, value if is_sequence else [value]))

    def _validate_scalar(self, value: Any) -> Any:
        def create_error(expected: str) -> UserError:
            return UserError(f"{format_option(self.name)} is {value!r}. It must be {expected}.")

        kind = self.value_type
        if kind not in _VALUE_TYPES:
            raise UserError(f"Option {self.name} has unsupported type {kind.__name__}. Use bool, int, float or str.")
        accepted_class, description = _VALUE_TYPES[kind]
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        has_valid_type = isinstance(value, accepted_class) and isinstance(value, bool) == (kind is bool)
        if not has_valid_type or (kind is float and not math.isfinite(value)):
            raise create_error(description)
        if self.choices and value not in self.choices:
            raise create_error(f"one of {', '.join(self.choices)}")
        for relation, compare, bound in (
            ("at least", operator.ge, self.at_least),
            ("above", operator.gt, self.above),
            ("at most", operator.le, self.at_most),
            ("below", operator.lt, self.below),
        ):
            if bound is not None and not compare(value, bound):
                raise create_error(f"{relation} {bound}")
        return kind(value)


def pop_options(options: Iterable[Option], overrides: dict[str, Any]) -> dict[str, Any]:
    """Remove `options` and their aliases from `overrides`, and return the validated values that are not None."""
    validated = {}
    for option in options:
        values = [value for name in (option.name, *option.aliases) if (value := overrides.pop(name, None)) is not None]
        if len(values) > 1:
            name, alias = format_option(option.name), format_option(option.aliases[0])
            raise UserError(f"{name} is set more than once, also through its alias {alias}. Pass only one of them.")
        if values:
            validated[option.name] = values[0] if option.code else option.validate_value(values[0])
    return validated
