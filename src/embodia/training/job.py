"""This module defines the job that every rank is given, and the files that it shares with its launcher."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from embodia.datasets.card import Card
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Edits
from embodia.datasets.held_out import Split
from embodia.datasets.mix import split
from embodia.datasets.windows import Windows, WindowShape
from embodia.platform.storage.files import Journal
from embodia.policies import PolicySpec
from embodia.policies.lineage import Training
from embodia.policies.workload import Workload
from embodia.training.recipe import Recipe

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"


@dataclass(frozen=True)
class TrainJob:
    """A job holds all that a rank needs in order to train. It is the same on every rank."""

    recipe: Recipe
    spec: PolicySpec
    workload: Workload
    data: tuple[Path, ...]
    cards: tuple[Card | None, ...]  # of each data set
    edits: tuple[Edits, ...]  # of each data set, as they were when the run began
    splits: tuple[Split, ...]  # of each data set
    lineage: Training
    run: Path  # the folder for checkpoints and journals
    asked_at: float  # the Unix time at which the command was given, or the last attempt failed
    per_node: int | None = None  # ranks in each node, if the user gave a number
    recovers: bool = False  # whether this attempt follows a failure
    compile_obstacle: str | None = None  # why it runs eagerly, although its recipe asked to compile
    reserved_gpu_bytes: int = 0  # that a rank's plan leaves to others on its GPU

    STAGE: ClassVar[str] = "train"
    SAMPLES: ClassVar[str] = "windows"  # what messages call them

    def windows(self, shape: WindowShape) -> list[tuple[Windows, Windows]]:
        """Open each data set, and return its windows for training and its held-out ones."""
        return [
            split(Dataset(root, card, edits=edits), self.recipe.data, shape, sides)
            for root, card, edits, sides in zip(self.data, self.cards, self.edits, self.splits, strict=True)
        ]

    def workload_of(self, recipe: Recipe) -> Workload:
        """Estimate what this job would cost under a changed recipe."""
        return recipe.workload(self.spec, [training for training, _ in self.windows(recipe.policy.window)])

    def report(self, event: str, **details: Any) -> None:
        """Append an event, with the present time. Only the first rank's call writes."""
        import torch.distributed as dist

        if dist.get_rank() == 0:
            self.events.append({"event": event, "time": round(time.time(), 1), **details})

    def is_asked_to_stop(self) -> bool:
        """Tell whether the launcher has asked the run to stop."""
        with suppress(OSError):
            return self.stop_request.exists()
        return False

    @property
    def metrics(self) -> Journal:
        """The journal with a row of measurements for each step."""
        return Journal(self.run / METRICS)

    @property
    def events(self) -> Journal:
        """The journal of starts, stops, skipped steps and warnings."""
        return Journal(self.run / EVENTS)

    @property
    def stop_request(self) -> Path:
        """The file whose existence tells the ranks to finish their step, save and end."""
        return self.run / ".stop"
