"""This module lays out --help. The generated reference shows the same usage lines, labels and texts."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup


def is_argument(parameter: Any) -> bool:
    """Tell whether a command's parameter is given by its position, and not by a flag."""
    return parameter.param_type_name == "argument"


def label(parameter: Any) -> str:
    """Return a parameter as a user types it, such as `POLICY...` or `--steps N`."""
    if is_argument(parameter):
        return parameter.metavar if parameter.nargs == 1 else f"{parameter.metavar}..."
    flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {parameter.metavar}"


def description(parameter: Any) -> str:
    """Return a parameter's help, with its default if that is a fixed value."""
    if parameter.default is None or parameter.default is False:
        return parameter.help
    return f"{parameter.help} By default, {parameter.default}."


class Command(TyperCommand):
    """This command's help starts with all that the user must give, and shows no Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [
            label(one) if one.required else f"[{label(one)}]" for one in self.params if is_argument(one)
        ]
        required_flags = [label(one) for one in self.params if one.required and not is_argument(one)]
        return [*arguments, *required_flags, "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Required": [], "Options": []}
        for parameter in self.get_params(ctx):
            title = "Required" if parameter.required else "Options"
            row = (label(parameter), description(parameter))
            sections["Arguments" if is_argument(parameter) else title].append(row)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class Workflow(TyperGroup):
    """This group lists its commands by the step of the workflow that each belongs to."""

    @property
    def steps(self) -> dict[str, list[Any]]:
        """The commands under the title of each step, in the order in which they were added."""
        by_step = defaultdict(list)
        for command in self.commands.values():
            assert isinstance(command, Command)
            by_step[str(command.rich_help_panel)].append(command)
        return by_step

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, commands in self.steps.items():
            with formatter.section(title):
                formatter.write_dl([(command.name.ljust(width), command.short_help) for command in commands])
