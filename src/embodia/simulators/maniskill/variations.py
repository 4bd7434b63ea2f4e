"""This module varies how a scene looks. Each change is drawn from a seed, and a rebuild undoes it."""

import zlib
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from embodia.datasets.readers.maniskill import NOMINAL

# A variation changes one scene, given the unwrapped environment and the scene's index in it.
Variation = Callable[[Any, int, np.random.Generator], None]

# Each value is drawn uniformly from its range, separately for each axis or colour channel.
_CAMERA_TURN = (-3, 3)  # degrees
_CAMERA_SHIFT = (-0.03, 0.03)  # metres
_BRIGHTNESS = (0.4, 1.6)  # a single factor for all channels
_TINT = (0.8, 1.2)
_COLOUR_SHIFT = (-0.2, 0.2)
_TABLE_COLOUR = (0.1, 0.7)


def _vary_cameras(base_env: Any, index: int, rng: np.random.Generator) -> None:
    """Turn and shift each camera that is not mounted on the robot."""
    import sapien

    for sensor in base_env.scene.sensors.values():
        if sensor.entity is None:
            camera = sensor.camera._render_cameras[index]
            turn = Rotation.from_rotvec(rng.uniform(*_CAMERA_TURN, 3), degrees=True)
            shift = rng.uniform(*_CAMERA_SHIFT, 3)
            camera.local_pose = camera.local_pose * sapien.Pose(shift, turn.as_quat(scalar_first=True))


def _vary_lights(base_env: Any, index: int, rng: np.random.Generator) -> None:
    """Change the brightness and the tint of all lights alike."""
    import sapien

    scene = base_env.scene.sub_scenes[index]
    factor = rng.uniform(*_BRIGHTNESS) * rng.uniform(*_TINT, 3)
    scene.render_system.ambient_light = np.array(scene.render_system.ambient_light)[:3] * factor
    for light in _components(scene, sapien.render.RenderLightComponent):
        light.color = np.array(light.color)[:3] * factor


def _vary_colours(base_env: Any, index: int, rng: np.random.Generator) -> None:
    """Give the table any plain colour, and shift those of the objects a little, so a red cube stays red."""
    if index > 0:  # the scenes of one environment share materials, so all take the first's colours
        return
    # Every colour is read before any is set, or a shared material would shift more than once.
    changes: list[tuple[Any, list[float], bool]] = []
    for scene in base_env.scene.sub_scenes:
        changes.extend(_draw_colours(scene, deepcopy(rng)))
    for material, colour, is_table in changes:
        material.base_color = colour
        if is_table:
            material.base_color_texture = None


def _draw_colours(scene: Any, rng: np.random.Generator) -> Iterator[tuple[Any, list[float], bool]]:
    """Yield each material, its new RGBA colour, and whether it is the table's. Robots keep their colours."""
    import sapien

    for body in _components(scene, sapien.render.RenderBodyComponent):
        if body.entity.find_component_by_type(sapien.physx.PhysxArticulationLinkComponent):
            continue
        shift = rng.uniform(*_COLOUR_SHIFT, 3)
        table_colour = rng.uniform(*_TABLE_COLOUR, 3)
        is_table = "table" in body.entity.name
        for shape in body.render_shapes:
            for part in shape.parts:
                material = part.material
                *rgb, alpha = material.base_color
                new_rgb = table_colour if is_table else np.clip(rgb + shift, 0, 1)
                yield material, [*new_rgb, alpha], is_table


def _components(scene: Any, kind: type) -> Iterator[Any]:
    """Yield the components of one type from all of a SAPIEN scene's entities."""
    for entity in scene.entities:
        for component in entity.components:
            if isinstance(component, kind):
                yield component


VARIATIONS: dict[str, Variation] = {
    NOMINAL: lambda *_: None,
    "camera": _vary_cameras,
    "light": _vary_lights,
    "colour": _vary_colours,
}


def vary(env: Any, index: int, variation: str, seed: int, draw: int | None = None) -> None:
    """Apply a variation to the environment's scene number `index`.

    A replay gives a `draw`, and an evaluation does not. A draw has a random stream of its own, so whatever
    the seed, recorded data never shows the variation that a policy is evaluated under.
    """
    entropy = [seed, zlib.crc32(variation.encode())]
    stream = np.random.SeedSequence(entropy, spawn_key=() if draw is None else (draw,))
    VARIATIONS[variation](env.unwrapped, index, np.random.default_rng(stream))
