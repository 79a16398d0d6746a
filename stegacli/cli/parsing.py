"""Extensions of Typer: option groups, an error for a repeated option, and flags with no type in the help."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption


class _HiddenFlagTypeMixin:
    """Removes the type name that Typer's help shows beside a boolean flag."""

    def get_params(self, context: Any) -> list[Any]:
        parameters = super().get_params(context)  # type: ignore[misc]
        for parameter in parameters:
            if isinstance(parameter, TyperOption) and parameter.is_flag:
                parameter.metavar = ""
        return parameters


class _CliGroup(_HiddenFlagTypeMixin, TyperGroup):
    pass


class _CliCommand(_HiddenFlagTypeMixin, TyperCommand):
    """Rejects a repeated single-valued option, of which Typer would silently use the last value."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        _, _, parsed_parameters = self.make_parser(context).parse_args(list(arguments))
        for parameter, count in Counter(parsed_parameters).items():
            if not isinstance(parameter, TyperOption) or parameter.multiple or parameter.is_flag:
                continue
            if count > 1:
                context.fail(f"{parameter.opts[0]} is given {count} times, and takes one value")
        return super().parse_args(context, arguments)


class CommandRegistry(typer.Typer):
    """A Typer application whose commands can take option groups."""

    def __init__(self, **options: Any) -> None:
        super().__init__(cls=_CliGroup, **options)

    def command(self, name: str | None = None, **options: Any) -> Callable[[Any], Any]:
        register = super().command(name, cls=_CliCommand, **options)
        return lambda function: register(_expand_option_groups(function))


@dataclass(frozen=True)
class OptionGroup:
    """`Annotated` metadata that replaces a command's parameter with the parameters of `factory`.

    The command receives the return value of `factory`.
    """

    factory: Callable[..., object]


def _expand_option_groups(function: Callable[..., object]) -> Callable[..., object]:
    """Return a wrapper of `function` whose signature has the options of each group, recursively."""
    parameters: list[inspect.Parameter] = []
    factories: dict[str, Callable[..., object]] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        match getattr(parameter.annotation, "__metadata__", ()):
            case (OptionGroup(factory),):
                factories[name] = _expand_option_groups(factory)
            case _:
                parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    for factory in factories.values():
        parameters += inspect.signature(factory).parameters.values()

    @wraps(function)
    def call_with_groups(**arguments: object) -> object:
        group_values = {}
        for group_name, factory in factories.items():
            factory_arguments = {name: arguments.pop(name) for name in inspect.signature(factory).parameters}
            group_values[group_name] = factory(**factory_arguments)
        return function(**arguments, **group_values)

    call_with_groups.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call_with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_with_groups


def make_option(
    flag: str,
    help_text: str,
    metavar: str | None = None,
    *,
    default: object = None,
    parser: Any = None,
    panel: str | None = None,
) -> Any:
    """Declare an option that takes a value. `flag` is explicit, so the parameter's name is internal."""
    return typer.Option(default, flag, help=help_text, metavar=metavar, parser=parser, rich_help_panel=panel)


def make_flag(flag: str, help_text: str, *, panel: str | None = None) -> Any:
    return typer.Option(False, flag, help=help_text, rich_help_panel=panel)


def make_output_option(help_text: str, metavar: str, *, default: str | None = None) -> Any:
    return typer.Option(default, "--output", "-o", help=help_text, metavar=metavar)
