"""A user's own environments: a point in a plane must reach a goal. Importing this registers them."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

LIMIT = 6
CARD = {
    "format": "lerobot",
    "robot": "point",
    "fps": 20,
    "cameras": [{"name": "image", "source": "observation.image"}],
    "state": [{"name": "goal", "source": "observation.state", "start": 2, "size": 2, "meaning": "position"}],
    "action": [{"name": "place", "source": "action", "size": 2, "meaning": "position"}],
}


class Point(gymnasium.Env):
    """The action is the next place. Leaving the square ends the episode. The picture's top row is red."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 20}
    action_space = spaces.Box(-1, 1, (2,))
    observation_space = spaces.Box(-np.inf, np.inf, (4,))

    def __init__(self, render_mode=None, nested=False, flag="is_success", draws="seeded", stops_at=None):
        self.render_mode, self.nested, self.flag, self.draws = render_mode, nested, flag, draws
        self.stops_at, self.renders = stops_at, 0
        self.values = np.zeros(4, np.float32)  # reused at every step, as fast environments do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        generator = {"seeded": self.np_random, "global": np.random, "fresh": np.random.default_rng()}
        self.values[:], self.steps = [0, 0, *generator[self.draws].uniform(0.2, 0.9, 2)], 0
        return self._observation(), {}

    def step(self, action):
        self.values[:2], self.steps = action, self.steps + 1
        distance = float(np.linalg.norm(action - self.values[2:]))
        info = {self.flag: distance < 0.01, "ragged": [[1], [1, 2]], "note": "text"}
        return self._observation(), -distance, bool(abs(action).max() > 1), self.steps == self.stops_at, info

    def render(self):
        self.renders += 1
        picture = np.zeros((16, 24, 3), np.uint8)
        picture[0, :, 0] = 255
        return picture

    def _observation(self):
        if not self.nested:
            return self.values
        pixels = {"top": self.render(), "wrist": self.render().transpose(2, 0, 1)}
        return {"pixels": pixels, "agent_pos": self.values[:2], "task": {"goal": self.values[2:]}, "id": "a"}


gymnasium.register("Point-v0", Point, max_episode_steps=LIMIT)
gymnasium.register("EndlessPoint-v0", Point)
