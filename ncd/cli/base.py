"""The parameter types, argument validation and error handling that all commands use."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ncd.runtime.launcher import exit_if_arguments_contain_secrets
from pipeline.errors import UserError, format_options_as_flags, redact_secrets
from pipeline.remote.url import Url, parse_local_path, parse_location

if TYPE_CHECKING:
    from ncd.runs.output_paths import OutputKind


class LocationType(click.Path):
    """A `click.Path` that recognizes URLs, which it would otherwise parse as a directory such as "s3:".

    `Command` treats it as an output if `output_kind` is set. Otherwise it is an input, and `pattern` matches the files
    that are read from a directory.
    """

    def __init__(
        self,
        *,
        url_okay: bool = False,
        dir_okay: bool = True,
        output_kind: "OutputKind | None" = None,
        pattern: str = "*",
    ) -> None:
        super().__init__(path_type=Path, dir_okay=dir_okay)
        self.output_kind, self.pattern = output_kind, pattern
        self._parse_value = parse_location if url_okay else parse_local_path
        if url_okay:
            self.name += "_or_url"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            location = self._parse_value(value)
        except UserError as error:
            self.fail(str(error), param, ctx)
        return location if isinstance(location, Url) else super().convert(value, param, ctx)


PATH = LocationType()
PATH_OR_URL, FILE_OR_URL = LocationType(url_okay=True), LocationType(url_okay=True, dir_okay=False)
OUTPUT_FILE = LocationType(output_kind="file", dir_okay=False)
OUTPUT_DIRECTORY = LocationType(output_kind="directory")
OUTPUT_RUN, OUTPUT_PACK = LocationType(output_kind="root"), LocationType(output_kind="root", url_okay=True)
OUTPUT_PARENT = LocationType(output_kind="parent")
POSITIVE = click.IntRange(min=1)
SEED = click.IntRange(0, 2**32 - 1)
SPLIT = click.Choice(["train", "val", "test", "all"])

data_option = click.option("--data", type=PATH_OR_URL, required=True, help="The path or URL of a pack.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print only one JSON object.")


@contextmanager
def translate_errors() -> Iterator[None]:
    """Convert a `UserError` or `OSError` to a `ClickException`, which prints one message and no traceback."""
    try:
        with format_options_as_flags():
            yield
    except UserError as error:
        raise click.ClickException(redact_secrets(str(error))) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        raise click.ClickException(f"{redact_secrets(message)}. Fix this error, then rerun the command.") from None


def get_raw_values(params: Iterable[click.Parameter], arguments: list[str]) -> dict[click.Option, list[str]]:
    """Return all unconverted values in `arguments` for each option in `params`. A flag's value is its spelling."""
    probes: dict[click.Option, click.Option] = {}  # from a copy that accepts repeated values to the original option
    for param in params:
        if isinstance(param, click.Option):
            spellings = [[flag] for flag in (*param.opts, *param.secondary_opts)] if param.is_flag else [param.opts]
            for flags in spellings:
                attributes: dict[str, Any] = {"is_flag": True} if param.is_flag else {"multiple": True}
                probes[click.Option([*flags, f"probe{len(probes)}"], **attributes)] = param
    probe_command = click.Command(None, params=list(probes), add_help_option=False)
    settings = {"ignore_unknown_options": True, "allow_extra_args": True, "resilient_parsing": True}
    parsed = probe_command.make_context(None, list(arguments), None, **settings).params
    raw_values: dict[click.Option, list[str]] = {}
    for probe, param in probes.items():
        if values := parsed.get(probe.name or ""):
            raw_values.setdefault(param, []).extend(probe.opts if probe.is_flag else values)
    return raw_values


@contextmanager
def _redact_usage_errors() -> Iterator[None]:
    """Remove URL secrets from click's usage errors, which quote the arguments."""
    try:
        yield
    except click.UsageError as error:
        if (message := redact_secrets(error.format_message())) == error.format_message():
            raise
        raise click.UsageError(message, error.ctx) from None


def _check_path_parameters(ctx: click.Context, raw_values: dict[click.Option, list[str]]) -> None:
    """Check the output parameters of `ctx` against all of its other parameters."""
    params = ctx.command.get_params(ctx)
    is_main = os.environ.get("RANK", "0") == "0"  # the other ranks write no output
    if not (is_main and any(getattr(param.type, "output_kind", None) for param in params)):
        return

    from ncd.runs.output_paths import InputPath, OutputPath, check_output_paths  # imports NumPy

    outputs, inputs = [], []
    for param in params:
        name = param.opts[0] if isinstance(param, click.Option) else param.human_readable_name.rstrip(".")
        values = ctx.params.get(param.name or "", raw_values.get(param, []))  # type: ignore[call-overload]
        for value in values if isinstance(values, tuple | list) else [values]:
            label = f"{name} {value}"
            path = Path(value.path) if isinstance(value, Url) and value.scheme == "file" else value
            if isinstance(path, str) and os.path.isfile(path):  # a string option, such as --config or --weights
                inputs.append(InputPath(label, Path(path)))
            elif isinstance(path, Path) and (kind := getattr(param.type, "output_kind", None)):
                outputs.append(OutputPath(label, path, kind))
            elif isinstance(path, Path):
                inputs.append(InputPath(label, path, getattr(param.type, "pattern", "*")))
    check_output_paths(outputs, inputs)


class Group(click.Group):
    """A group that redacts the secrets of a URL that is passed as the command name."""

    def invoke(self, ctx: click.Context) -> Any:
        exit_if_arguments_contain_secrets()
        with _redact_usage_errors():
            return super().invoke(ctx)


class Command(click.Command):
    """A command that validates option values and output paths, and prints errors without a traceback."""

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        exit_if_arguments_contain_secrets()
        with _redact_usage_errors():
            return super().make_context(*args, **kwargs)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        raw_values = get_raw_values(self.get_params(ctx), args)
        remaining_args = super().parse_args(ctx, args)
        for param, values in raw_values.items():
            flag, value = param.opts[0], ctx.params.get(param.name or "")
            if not param.multiple and len(distinct := list(dict.fromkeys(values))) > 1:
                raise click.UsageError(f"{flag} has conflicting values {' and '.join(distinct)}. Pass only one.", ctx)
            if isinstance(value, float) and not math.isfinite(value):
                raise click.UsageError(f"{flag} is {value}. It must be a finite number.", ctx)
        with translate_errors():
            _check_path_parameters(ctx, raw_values)
        return remaining_args

    def invoke(self, ctx: click.Context) -> Any:
        with translate_errors():
            return super().invoke(ctx)


def echo_json(value: Any, *, err: bool = False) -> None:
    """Print `value` as JSON, to stderr if `err`."""
    click.echo(json.dumps(value, indent=1), err=err)
