"""This module records where a simulated episode came from, so that its scene can be built again."""

import re
from dataclasses import dataclass
from typing import Self

SCENE = "start_scene"  # in meta/episodes: the first state of a scene that its seed does not give

_EPISODE_ID = re.compile(r"(?P<task>[\w-]+:.+)/(?P<variation>[\w-]+)/(?P<seed>\d+)(?:#(?P<draw>\d+))?")


@dataclass(frozen=True)
class Origin:
    """An origin identifies a simulated scene. Its text, TASK/VARIATION/SEED[#DRAW], is the `episode_id`."""

    task: str  # as SIMULATOR:TASK
    variation: str  # the name of the simulator's variation
    seed: int  # the scene's seed, or only its number if the episode has a `SCENE`
    # A replay numbers its random draws of the variation. An evaluation never uses these draws.
    draw: int | None = None

    def __str__(self) -> str:
        scene = f"{self.task}/{self.variation}/{self.seed}"
        return scene if self.draw is None else f"{scene}#{self.draw}"

    @classmethod
    def parse(cls, episode_id: str | None) -> Self | None:
        """Return the origin that `episode_id` spells out, or None if it is any other kind of id."""
        match = _EPISODE_ID.fullmatch(episode_id or "")
        if not match:
            return None
        draw = int(match["draw"]) if match["draw"] else None
        return cls(match["task"], match["variation"], int(match["seed"]), draw)
