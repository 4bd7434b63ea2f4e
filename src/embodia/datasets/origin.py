"""Where a simulated episode came from, kept as its `episode_id`, so that its scene can be built again."""

import re
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Origin:
    task: str  # SIMULATOR:TASK
    variation: str
    seed: int  # of the scene
    draw: int | None = None  # of the variation, in a replay. No evaluation has these draws

    def __str__(self) -> str:
        return f"{self.task}/{self.variation}/{self.seed}" + ("" if self.draw is None else f"#{self.draw}")

    @classmethod
    def parse(cls, episode_id: str | None) -> Self | None:
        found = re.fullmatch(r"([\w-]+:.+)/([\w-]+)/(\d+)(?:#(\d+))?", episode_id or "")
        return cls(found[1], found[2], int(found[3]), int(found[4]) if found[4] else None) if found else None
