"""This module writes the page on the commands, from the texts of --help."""

import re
from collections.abc import Iterator
from typing import Any

import typer

from embodia import cli
from embodia.cli import help_pages
from scripts.reference import markdown

_INTRODUCTION = """
These are the commands of `embodia`, in the order of the workflow. `embodia COMMAND --help` prints the same
text. [Conventions](index.md) explains what all commands share, such as names, `--set`, `--json` and the exit
status. Each command is also a [Python function](python.md).
"""
# For each command, this names its guide, and then the pages that have the keys of its --set.
_FURTHER_READING = {
    "doctor": "install",
    "init": "pipelines",
    "run": "pipelines pipeline",
    "ingest": "data card",
    "inspect": "inspect card",
    "view": "curating",
    "edit": "curating planner",
    "record": "recording suite",
    "augment": "augment augment",
    "imagine": "imagine recipe",
    "plan": "planning recipe",
    "train": "training recipe",
    "reinforce": "reinforcement recipe suite",
    "ui": "lineage",
    "eval": "evaluation suite planner recipe",
    "drive": "driving robot planner recipe",
    "serve": "serving robot planner recipe",
    "export": "export recipe",
}
# Help is plain text, in which these are code: a flag, KEY=VALUE, an address, and a name with an underscore.
_CODE = re.compile(r"--[\w-]+|[\w.]+=[\w./-]*\w|\w+://[\w/]*|\w+_\w+")


def page() -> list[str]:
    """Return the blocks of the page."""
    steps = typer.main.get_command(cli.app).steps
    overview = [
        (step if command is commands[0] else "", _link(command), _marked(command.short_help))
        for step, commands in steps.items()
        for command in commands
    ]
    blocks = [
        "# Commands",
        markdown.paragraph(_INTRODUCTION),
        markdown.table(["Step", "Command", "What it does"], overview),
    ]
    for step, commands in steps.items():
        blocks.append(f"## {step}")
        for command in commands:
            blocks += _section(command)
    return blocks


def _link(command: Any) -> str:
    return f"[`{command.name}`](#embodia-{command.name})"


def _section(command: Any) -> Iterator[str]:
    yield f"### embodia {command.name}"
    yield markdown.fenced("text", " ".join(["embodia", command.name, *command.collect_usage_pieces(None)]))
    for text in command.help.split("\n\n"):
        yield markdown.paragraph(_marked(text))
    parameters = sorted(command.params, key=help_pages.is_argument, reverse=True)
    rows = [(f"`{help_pages.label(one)}`", _marked(help_pages.description(one))) for one in parameters]
    yield markdown.table(["Argument or flag", "Meaning"], rows)
    guide, *kinds = _FURTHER_READING[command.name].split()
    further = f"[The guide](../guides/{guide}.md) has examples."
    if kinds:
        links = [f"[{kind} keys]({kind}-keys.md)" for kind in kinds]
        further += f" For `--set`, see the {markdown.listed(links)}."
    yield markdown.paragraph(further)


def _marked(text: str) -> str:
    return markdown.escaped(markdown.outside_code(text, lambda piece: _CODE.sub(r"`\g<0>`", piece)))
