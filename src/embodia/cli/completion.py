"""This module suggests values when the user presses Tab. If it suggests none, the shell completes paths."""

from collections.abc import Callable
from pathlib import Path


def built_in(kind: str) -> Callable[[str], list[str]]:
    """Return a completion of the built-in names and files of a "pipeline", "recipe", "card" or "suite"."""

    def complete(incomplete: str) -> list[str]:
        from embodia.platform.config.settings import builtins

        names = [name for name in builtins(kind) if name.startswith(incomplete)]
        # Any suggestion keeps the shell from offering paths, so those that could be meant are added.
        return names + _nearby_paths() if names else []

    return complete


def one_of(*choices: str) -> Callable[[], list[str]]:
    """Return a completion for a flag that takes one of a few words."""
    return lambda: list(choices)


def _nearby_paths() -> list[str]:
    """Return the YAML files and the folders in the working folder. Typer keeps those that match."""
    paths = [path for path in sorted(Path().iterdir()) if not path.name.startswith(".")]
    files = [path.name for path in paths if path.suffix in (".yaml", ".yml")]
    return files + [f"{path.name}/" for path in paths if path.is_dir()]
