"""This module splits a picture into a cheap snapshot at every step, and its rendering when it is wanted.

It must be used only after `installation.load`, which chooses how MuJoCo renders.
"""

from typing import Any

import numpy as np

from embodia.simulators import opengl

# These are MuJoCo's names of the cameras, by their names in the card `libero`.
_CAMERAS = {"agentview": "agentview", "eye_in_hand": "robot0_eye_in_hand"}
_MOST_SHAPES = 1000  # in one picture, as in robosuite
_COLLISION_SHAPES = 0  # robosuite's group for them


class Snapshots:
    """Snapshots hold, for each camera, the poses and colours of all that it would see at one instant."""

    def __init__(self, model: Any, data: Any) -> None:
        import mujoco

        self.model = model
        self.scenes = {name: mujoco.MjvScene(model, maxgeom=_MOST_SHAPES) for name in _CAMERAS}
        self._data = data
        self._options = mujoco.MjvOption()
        self._options.geomgroup[_COLLISION_SHAPES] = False
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED

    def take(self) -> None:
        """Replace the snapshots with those of the present instant."""
        import mujoco

        everything = mujoco.mjtCatBit.mjCAT_ALL
        for name, scene in self.scenes.items():
            self._camera.fixedcamid = self.model.camera(_CAMERAS[name]).id
            mujoco.mjv_updateScene(
                self.model, self._data, self._options, None, self._camera, everything, scene
            )


class Renderer:
    """A renderer holds a task's meshes and textures once, and draws the snapshots of any of its scenes."""

    def __init__(self, model: Any, size: int) -> None:
        import mujoco

        self._size = size
        with opengl.explaining_failure():
            self._opengl = mujoco.GLContext(size, size)
            self._opengl.make_current()
        buffer = model.vis.global_
        buffer.offwidth = max(buffer.offwidth, size)
        buffer.offheight = max(buffer.offheight, size)
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_150)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)

    def driver(self) -> str:
        """Name the device that renders, and its driver."""
        self._opengl.make_current()
        return opengl.driver()

    def render(self, snapshots: Snapshots) -> dict[str, np.ndarray]:
        """Return each camera's picture, upright RGB uint8 [size, size, 3]."""
        import mujoco

        self._opengl.make_current()
        viewport = mujoco.MjrRect(0, 0, self._size, self._size)
        pictures = {}
        for name, scene in snapshots.scenes.items():
            bottom_up = np.empty((self._size, self._size, 3), np.uint8)
            mujoco.mjr_render(viewport, scene, self._context)
            mujoco.mjr_readPixels(bottom_up, None, viewport, self._context)
            pictures[name] = bottom_up[::-1].copy()
        return pictures

    def close(self) -> None:
        """Free the renderer's memory, of which a GPU would run out after some tasks."""
        self._opengl.make_current()  # or else another context's textures would be freed
        self._context.free()
        self._opengl.free()
