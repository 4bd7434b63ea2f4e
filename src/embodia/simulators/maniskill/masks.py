"""This module tells which pixels of ManiSkill's pictures show a robot or an object."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from embodia.simulators import Scenes, Segmented
from embodia.simulators.maniskill.recorder import restore_state
from embodia.simulators.maniskill.scenes import without_autograd

# Any other body is kept, as to erase one that matters would spoil the episode.
_SCENERY = ("ground", "table", "table-workspace")
_NOTHING = 0  # the segmentation's id for a pixel that shows no body


def play(
    env: Any, scenes: Scenes, actions: np.ndarray, extras: Mapping[str, np.ndarray]
) -> Iterator[dict[str, Segmented]]:
    """Yield what each camera shows before each action. `scenes` holds one episode, which runs in `env`.

    Each frame's recorded state is restored, if `extras` has it. The actions alone may push an object another
    way, because the physics engine remembers contacts from the episodes that were recorded before.
    """
    base_env = env.unwrapped
    bodies = base_env.segmentation_id_map
    background = [_NOTHING, *(number for number, body in bodies.items() if body.name in _SCENERY)]
    streams = {name.replace(".", "/", 2): rows for name, rows in extras.items()}  # as env_states/actors/NAME
    for step, action in enumerate(actions):
        known = {name: rows[step] for name, rows in streams.items() if np.isfinite(rows[step]).all()}
        with without_autograd(env):
            restore_state(base_env, known)
        [observation] = scenes.observe([0])
        frame = {}
        for camera, picture in observation.pictures.items():
            # This reads the buffers that `observe` rendered.
            textures = base_env.scene.sensors[camera].get_obs(rgb=False, depth=False, position=False)
            numbers = textures["segmentation"][0, ..., 0].cpu().numpy()
            frame[camera] = Segmented(picture, ~np.isin(numbers, background))
        yield frame
        scenes.step([0], action[None])
