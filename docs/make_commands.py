"""Write commands.md from the commands' own help. `make reference` runs this."""

from pathlib import Path

import typer.main

from shardmill_cli.main import make_app

PAGE = Path(__file__).with_name("commands.md")
_OPENING = """# Commands

This page is made from `--help` by `make reference`. `shardmill --install-completion` sets up the shell's completion,
and `shardmill --version` names the release.

Results go to stdout, and progress and messages to stderr. The exit status is 0 when done, 1 for bad data or a failed
check, 2 for bad usage, 75 if another build holds the dataset, and 130 or 143 on a signal.
"""


def commands(group=None, parent=None, name="shardmill"):
    """Yield the context of every command, each group before its members."""
    group = group or typer.main.get_command(make_app())
    context = group.context_class(group, info_name=name, parent=parent, terminal_width=116, **group.context_settings)
    yield context
    for member_name, member in getattr(group, "commands", {}).items():
        yield from commands(member, context, member_name)


def page():
    leaves = [context for context in commands() if not hasattr(context.command, "commands")]
    builds = [context for context in leaves if context.parent.parent]
    of_all = _shared(leaves)
    of_builds = [record for record in _shared(builds) if record not in of_all]
    sections = [
        _OPENING,
        _section("Flags of every command", _listed(leaves[0], of_all)),
        _section("Flags of every `preprocess` and `slice`", _listed(builds[0], of_builds)),
    ]
    for context in leaves:
        formatter = context.make_formatter()
        context.command.format_usage(context, formatter)
        context.command.format_help_text(context, formatter)
        told = of_all + (of_builds if context in builds else [])
        own = _listed(context, [record for record in _records(context) if record not in told])
        sections.append(_section(context.command_path.removeprefix("shardmill "), f"{formatter.getvalue()}\n{own}"))
    return "\n".join(sections)


def _records(context):
    return [record for records in context.command.help_sections(context).values() for record in records]


def _shared(contexts):
    others = [_records(context) for context in contexts[1:]]
    return [record for record in _records(contexts[0]) if record[0][0] == "-" and all(record in one for one in others)]


def _listed(context, records):
    formatter = context.make_formatter()
    formatter.write_dl(records)
    return formatter.getvalue()


def _section(title, text):
    return f"## {title}\n\n```text\n{text.rstrip()}\n```\n"


if __name__ == "__main__":
    PAGE.write_text(page())
