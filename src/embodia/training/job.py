"""What every rank is told, and the files through which the ranks and their launcher speak."""

from dataclasses import dataclass
from pathlib import Path

from embodia.datasets.card import Card
from embodia.platform.storage.files import Journal
from embodia.policies import PolicySpec
from embodia.policies.lineage import Training
from embodia.policies.workload import Workload
from embodia.training.recipe import Recipe

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"


@dataclass(frozen=True)
class TrainJob:
    recipe: Recipe
    spec: PolicySpec
    workload: Workload
    data: tuple[Path, ...]
    cards: tuple[Card | None, ...]  # of each data set
    lineage: Training
    run: Path
    asked_at: float  # by the wall clock: when the command was given, or when the last attempt failed
    per_node: int | None = None  # ranks, if the user said
    recovers: bool = False
    compile_obstacle: str | None = None  # why it runs eagerly, although its recipe asked to compile

    @property
    def metrics(self) -> Journal:
        return Journal(self.run / METRICS)

    @property
    def events(self) -> Journal:
        return Journal(self.run / EVENTS)

    @property
    def stop_request(self) -> Path:
        """Once this file exists, the ranks finish their step, save and end."""
        return self.run / ".stop"
