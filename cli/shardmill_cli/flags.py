"""Making a command's flags from its settings classes."""

import inspect
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperArgument, TyperCommand

from shardmill.settings import REQUIRED, Parameter, flag, parameters
from shardmill_cli.output import Output, OutputSettings

_METAVARS = {int: "N", float: "X", Path: "PATH"}


@dataclass(frozen=True)
class Argument:
    name: str
    metavar: str
    help: str
    many: bool = False
    default: str | None = None


DATASET = Argument("dataset", "DATASET", "The dataset's folder.")


class _Command(TyperCommand):
    """Shows arguments as people type them, where Typer adds braces and Python's types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(str(one.metavar) for one in self.params if isinstance(one, TyperArgument)), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, records in self.help_sections(ctx).items():
            with formatter.section(title):
                formatter.write_dl(records)

    def help_sections(self, ctx: Any) -> dict[str, list[Any]]:
        given = self.get_params(ctx)
        return {
            "Arguments": [(one.metavar, one.help) for one in given if isinstance(one, TyperArgument)],
            "Options": [one.get_help_record(ctx) for one in given if not isinstance(one, TyperArgument)],
        }


def new_app(*, add_completion: bool = False) -> typer.Typer:
    return typer.Typer(
        add_completion=add_completion,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def add_command(
    app: typer.Typer,
    words: str,
    run: Callable[..., None],
    *,
    summary: str,
    example: str,
    arguments: Sequence[Argument],
    flags: Mapping[str, Parameter],
    sections: Mapping[str, str] | None = None,
) -> None:
    """Add a command that calls `run(output, options, **arguments)`.

    `options` has what the config file and the flags gave, as text: the library converts and checks it.
    `sections` names other sections of that file, and the option that gets each one whole.
    """

    def command(config: str | None, **given: Any) -> None:
        positional = {argument.name: given.pop(argument.name) for argument in arguments}
        options = {name: value for name, value in given.items() if value not in (None, [], ())}
        if config is not None:
            from shardmill_cli.config import config_options, read_sections

            options = {**config_options(config, words, {**flags, **parameters(OutputSettings)}), **options}
            options |= {name: read_sections(config).get(title) for title, name in (sections or {}).items()}
        shown = OutputSettings(**{name: options.pop(name) for name in parameters(OutputSettings) if name in options})
        with Output(as_json=shown.json, quiet=shown.quiet) as output, warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: output.warn(str(message))
            if shown.quiet:
                logging.disable(logging.WARNING)
            run(output, options, **positional)

    common = [
        _keyword(
            "config", str | None, None, typer.Option(metavar="FILE", help="YAML with a section for each command.")
        ),
        _flag(parameters(OutputSettings)["json"]),
        _flag(parameters(OutputSettings)["quiet"], "-q"),
    ]
    signature = [*map(_positional, arguments), *map(_flag, flags.values()), *common]
    command.__signature__ = inspect.Signature(signature)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in signature}
    # "\b" keeps the example from being wrapped.
    help_text = f"{summary}\n\n\b\nExample:\n  {example}"
    app.command(words.split()[-1], cls=_Command, help=help_text, short_help=summary)(command)


def _keyword(name: str, annotation: Any, default: Any, info: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[annotation, info]
    )


def _positional(argument: Argument) -> inspect.Parameter:
    default = inspect.Parameter.empty if argument.default is None else argument.default
    info = typer.Argument(metavar=argument.metavar, help=argument.help)
    return _keyword(argument.name, list[str] if argument.many else str, default, info)


def _flag(parameter: Parameter, *short: str) -> inspect.Parameter:
    """Flags default to None, so that one that was not given does not override the config file."""
    name, rules, default = flag(parameter.name), parameter.option, parameter.default
    if parameter.type is bool:
        help_text = rules.help + (" [default: on]" if default else "")
        return _keyword(
            parameter.name, bool | None, None, typer.Option(f"{name}/--no-{name[2:]}", *short, help=help_text)
        )
    if default is REQUIRED:
        help_text = f"{rules.help} [required]"
    elif default in (None, ()):
        help_text = rules.help
    else:
        help_text = f"{rules.help} [default: {','.join(map(str, default)) if isinstance(default, tuple) else default}]"
    if get_origin(parameter.type) is Literal:
        metavar = "|".join(map(str, get_args(parameter.type)))
    else:
        metavar = _METAVARS.get(parameter.type, "TEXT")
    info = typer.Option(name, metavar=rules.metavar or metavar, help=help_text)
    return _keyword(parameter.name, list[str] | None if rules.repeated else str | None, None, info)
