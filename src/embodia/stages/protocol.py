"""This module defines what all stages have in common. Commands, the API and pipelines all go through it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class StageResult:
    """A result says where a stage's output is, and whether it was there already."""

    out: Path
    reused: bool
    summary: dict[str, Any] = field(default_factory=dict)  # what --json prints


class Stage(Protocol):
    """A stage is one step of the work, such as training. Building one only notes its options."""

    def inputs(self) -> Mapping[str, Any]:
        """Return the values that decide what the stage makes. An output folder is bound to them."""

    def check(self) -> None:
        """Raise `InputError` for whatever can be refused before any work. It writes nothing."""

    def run(self, out: str | Path) -> StageResult:
        """Do what `out` still lacks. It refuses all that `check` does, so that need not be called first."""
