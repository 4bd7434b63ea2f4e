"""Changes to how a scene looks. Each is drawn from the episode's seed, and a rebuild undoes it."""

import zlib
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from embodia.datasets.readers.maniskill import NOMINAL

Variation = Callable[[Any, int, np.random.Generator], None]  # takes an environment and one of its scenes


def _camera(env: Any, index: int, rng: np.random.Generator) -> None:
    """Each camera that is not on the robot moves by up to 3 cm and 3 degrees, along and about each axis."""
    import sapien

    for sensor in env.scene.sensors.values():
        if sensor.entity is None:
            camera = sensor.camera._render_cameras[index]
            turn = Rotation.from_rotvec(rng.uniform(-3, 3, 3), degrees=True).as_quat(scalar_first=True)
            camera.local_pose = camera.local_pose * sapien.Pose(rng.uniform(-0.03, 0.03, 3), turn)


def _light(env: Any, index: int, rng: np.random.Generator) -> None:
    """Every light is 0.4 to 1.6 times as bright, with a tint of up to 20% in each channel."""
    import sapien

    scene, factor = env.scene.sub_scenes[index], rng.uniform(0.4, 1.6) * rng.uniform(0.8, 1.2, 3)
    scene.render_system.ambient_light = np.array(scene.render_system.ambient_light)[:3] * factor
    for light in _components(scene, sapien.render.RenderLightComponent):
        light.color = np.array(light.color)[:3] * factor


def _colour(env: Any, index: int, rng: np.random.Generator) -> None:
    """The table takes any plain colour. The rest but the robot shifts a little, so a red cube stays red."""
    if index:  # the scenes of one environment share materials, so all take the first's colours
        return
    for material, colour, plain in [c for one in env.scene.sub_scenes for c in _colours(one, deepcopy(rng))]:
        material.base_color = colour
        if plain:
            material.base_color_texture = None


def _colours(scene: Any, rng: np.random.Generator) -> Iterator[tuple[Any, list[float], bool]]:
    """Each material, its new colour, and whether it loses its texture."""
    import sapien

    for body in _components(scene, sapien.render.RenderBodyComponent):
        if body.entity.find_component_by_type(sapien.physx.PhysxArticulationLinkComponent):
            continue
        shift, plain = rng.uniform(-0.2, 0.2, 3), rng.uniform(0.1, 0.7, 3)
        is_table = "table" in body.entity.name
        for material in (part.material for shape in body.render_shapes for part in shape.parts):
            *rgb, alpha = material.base_color
            yield material, [*(plain if is_table else np.clip(rgb + shift, 0, 1)), alpha], is_table


def _components(scene: Any, kind: type) -> Iterator[Any]:
    return (part for entity in scene.entities for part in entity.components if isinstance(part, kind))


VARIATIONS: dict[str, Variation] = {
    NOMINAL: lambda *_: None,
    "camera": _camera,
    "light": _light,
    "colour": _colour,
}


def vary(env: Any, index: int, variation: str, seed: int, draw: int | None = None) -> None:
    """An evaluation gives no `draw`. With one, the numbers come from another stream, whatever the seed."""
    entropy = [seed, zlib.crc32(variation.encode())]
    stream = np.random.SeedSequence(entropy, spawn_key=() if draw is None else (draw,))
    VARIATIONS[variation](env.unwrapped, index, np.random.default_rng(stream))
