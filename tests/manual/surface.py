"""The public surface as lines of text. Run as a script, it adds what is new to surface.txt."""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import typer.main

from shardmill.kinds import all_kinds
from shardmill_cli.main import make_app

PINNED = Path(__file__).with_name("surface.txt")
# Users are handed these and never make one, so their attributes are public and their constructors are not.
_HANDED_OUT = ("BuildResult", "Dataset", "StepContext")


def library_lines():
    for package in ["shardmill", *(f"shardmill.kinds.{kind}" for kind in all_kinds())]:
        module = import_module(package)
        for name in module.__all__:
            yield from _described(f"{package}.{name}", getattr(module, name))


def _described(name, thing):
    yield name
    if inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("shardmill")]
        if issubclass(thing, BaseException):
            yield from (f"{name} derives from {base.__name__}" for base in thing.__mro__[1:-2])
            return
        members = {member: value for base in reversed(ours) for member, value in vars(base).items()}
        fields = {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
        for member in sorted(members.keys() - fields):
            if not member.startswith("_") or member in ("__len__", "__iter__", "__getitem__", "__contains__"):
                yield from _described(f"{name}.{member}", members[member])
        if thing.__name__ in _HANDED_OUT:
            yield from (f"{name}.{field}" for field in fields if not field.startswith("_"))
            return
    if inspect.isclass(thing) or inspect.isfunction(thing):
        arguments = [one for one in inspect.signature(thing).parameters.values() if one.name != "self"]
        for place, argument in enumerate(arguments):
            if not argument.name.startswith("_"):
                where = f"{place}: " if argument.kind == argument.POSITIONAL_OR_KEYWORD else ""
                yield f"{name}({where}{argument.replace(annotation=argument.empty)})"


def command_lines(command=None, words="shardmill"):
    command = command or typer.main.get_command(make_app())
    for parameter in command.params:
        default = (parameter.help or "").partition("[default: ")[2].removesuffix("]")
        spelled = parameter.opts + parameter.secondary_opts if parameter.opts[0][0] == "-" else [parameter.metavar]
        yield f"$ {words} {' '.join(spelled)}{f' = {default}' if default else ''}"
    for name, member in getattr(command, "commands", {}).items():
        yield from command_lines(member, f"{words} {name}")


def current():
    return {*library_lines(), *command_lines()}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | current())))
