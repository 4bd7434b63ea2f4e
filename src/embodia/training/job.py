"""What every rank is told, and the files through which rank 0 reports back."""

from dataclasses import dataclass
from pathlib import Path

from embodia.checkpoints import Checkpoint
from embodia.datasets.card import Card
from embodia.platform.files import Journal
from embodia.policies import PolicySpec
from embodia.training.recipe import Recipe

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    spec: PolicySpec
    data: tuple[Path, ...]
    card: Card | None
    run: Path
    resume: Checkpoint | None
    asked_at: float  # when the command was given, by the wall clock

    @property
    def metrics(self) -> Journal:
        return Journal(self.run / METRICS)

    @property
    def events(self) -> Journal:
        return Journal(self.run / EVENTS)
