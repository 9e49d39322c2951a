"""Click options for the `Option` declarations of recipes and the trainer, and `--config` TOML files."""

import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from ncd.cli.base import Command, get_raw_values, translate_errors
from ncd.recipes import Option, Recipe
from ncd.recipes.builtin import BUILTIN_RECIPES, DEFAULT_RECIPE
from ncd.recipes.options import resolve_default
from ncd.recipes.resolve import find_recipe, validate_option_names
from pipeline.errors import UserError, format_flag
from pipeline.families import FAMILIES

_USER_RECIPE_KEY = "ncd.user_recipe"  # in `Context.meta`
_EXCLUSIVE_OPTIONS = {"epochs": "steps", "steps": "epochs"}

table_option = click.option("--format", "table_format", type=click.Choice(["markdown", "latex"]), default="markdown")
trust_option = click.option("--trust-code", is_flag=True, help="Allow importing the user code that a run contains.")


def _format_default(default: Any) -> str:
    values = {family.title: resolve_default(default, family) for family in FAMILIES.values()}
    texts = {title: {"True": "on", "False": "off"}.get(str(value), str(value)) for title, value in values.items()}
    if len(set(texts.values())) == 1:
        return texts.popitem()[1]
    return ", ".join(f"{title} {text}" for title, text in texts.items())


def _convert_empty_to_none(ctx: click.Context, param: click.Parameter, value: Any) -> Any:
    return None if value == () else value


def _to_click_option(option: Option, recipe_names: Iterable[str] = ()) -> click.Option:
    """Convert `option`. Its click default is None, so that the library can distinguish an explicit value."""
    flags = [format_flag(name) if len(name) > 1 else f"-{name}" for name in (option.name, *option.aliases)]
    if option.value_type is bool:
        flags[0] += "/" + format_flag(option.opposite or f"no_{option.name}")
    text = f"({', '.join(recipe_names)}) {option.help}" if recipe_names else option.help
    if option.default is not None:
        text += f"  [default: {_format_default(option.default)}]"
    elif hasattr(DEFAULT_RECIPE, option.name) and not recipe_names:
        defaults = {name: _format_default(getattr(recipe, option.name)) for name, recipe in BUILTIN_RECIPES.items()}
        text += f"  [{'; '.join(f'{name}: {default}' for name, default in defaults.items())}]"
    attributes: dict[str, Any] = {"type": click.Choice(option.choices) if option.choices else option.value_type}
    attributes |= {"default": None, "multiple": option.many, "help": text, "callback": _convert_empty_to_none}
    return click.Option([*flags, option.name], **attributes)


def add_options(*options: Option) -> Callable[[click.Command], click.Command]:
    """Return a decorator that adds `options` to a command."""

    def extend_params(command: click.Command) -> click.Command:
        command.params.extend(map(_to_click_option, options))
        return command

    return extend_params


def _collect_recipe_options(recipes: Iterable[Recipe]) -> list[click.Option]:
    recipe_names: dict[Option, list[str]] = {}
    for recipe in recipes:
        for option in recipe.options:
            recipe_names.setdefault(option, []).append(recipe.name)
    return [_to_click_option(option, names) for option, names in recipe_names.items()]


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"--config {path} is not valid TOML: {error}. Fix its syntax, and save it as UTF-8.") from None


def _convert_config_value(path: Path, key: str, value: Any, param: click.Option) -> list[str]:
    if param.is_flag:
        if not isinstance(value, bool):
            raise UserError(f"{path}: {key} is {value!r}. It must be true or false.")
        return param.opts[:1] if value else param.secondary_opts[:1]
    elements = value if isinstance(value, list) and param.multiple else [value]
    if any(isinstance(element, list | dict | bool) for element in elements):
        raise UserError(f"{path}: {key} is {value!r}. Set one number or string. A sweep needs one file per run.")
    return [f"{param.opts[0]}={element}" for element in elements]


def _convert_config(path: Path, config: dict[str, Any], params: list[click.Parameter], explicit: set[str]) -> list[str]:
    """Convert `config` to arguments, except for the options that the command line overrides through `explicit`."""
    allowed = {
        flag.lstrip("-"): param
        for param in params
        if isinstance(param, click.Option) and param.name not in ("config", "help", "trust_code")
        for flag in param.opts
    }
    arguments = []
    for key, value in config.items():
        if (param := allowed.get(key.replace("_", "-"))) is None:
            raise UserError(f"{path}: {key} is not a valid --config key. Use one of: {', '.join(allowed)}.")
        if param.name not in explicit and _EXCLUSIVE_OPTIONS.get(param.name or "") not in explicit:
            arguments += _convert_config_value(path, key, value, param)
    return arguments


class RecipeCommand(Command):
    """A command with `--recipe`, `--config`, and the options of either the built-in recipes or the user's recipe."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        recipe_help = f"{', '.join(BUILTIN_RECIPES)}, or a custom FILE.py:Name.  [default: {DEFAULT_RECIPE.name}]"
        config_help = "A TOML file of option values. The command line overrides it."
        self.params.append(click.Option(["--recipe"], help=recipe_help))
        self.params.append(click.Option(["--config"], metavar="FILE", help=config_help, expose_value=False))
        self._builtin_options = _collect_recipe_options(BUILTIN_RECIPES.values())

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        _, options = ctx.meta.get(_USER_RECIPE_KEY, (None, self._builtin_options))
        is_shadowed = any("--name" in option.opts for option in options)  # a recipe's own --name takes precedence
        return [*(param for param in super().get_params(ctx) if not (is_shadowed and param.name == "name")), *options]

    def _register_user_recipe(self, ctx: click.Context, reference: str) -> None:
        recipe, code = find_recipe(reference)
        if code is not None:
            validate_option_names(recipe, (), *(param.name or "" for param in self.params if param.name != "name"))
            ctx.meta[_USER_RECIPE_KEY] = code, _collect_recipe_options([recipe])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        def get_explicit_values() -> dict[str, str]:
            return {param.name or "": values[0] for param, values in get_raw_values(self.get_params(ctx), args).items()}

        with translate_errors():
            explicit = get_explicit_values()
            path = Path(explicit["config"]) if "config" in explicit else None
            config = _read_toml(path) if path else {}
            if reference := explicit.get("recipe", config.get("recipe")):
                self._register_user_recipe(ctx, str(reference))
            if path:  # parses `args` again, since a user's recipe changes the options
                args = [*_convert_config(path, config, self.get_params(ctx), set(get_explicit_values())), *args]
        remaining_args = super().parse_args(ctx, args)
        if _USER_RECIPE_KEY in ctx.meta:
            ctx.params["recipe"], _ = ctx.meta[_USER_RECIPE_KEY]
        return remaining_args
