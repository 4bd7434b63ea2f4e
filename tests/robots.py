"""Made-up recordings in the shapes of DROID and LIBERO."""

import shutil

import numpy as np

from embodia.datasets.convert import staging, writer
from embodia.datasets.episode import ACTION, STATE, Episode
from embodia.datasets.layout import SideFile
from embodia.embodiment import Camera, Embodiment, Part, width

_JOINTS = (
    Part(name="joint", size=7, meaning="joint_position", unit="rad"),
    Part(name="gripper", size=1, meaning="gripper", unit="fraction", open=0, closed=1),
)
DROID = Embodiment(
    robot="panda",
    fps=15,
    cameras=(Camera(name="wrist", view="wrist"), Camera(name="exterior_1"), Camera(name="exterior_2")),
    state=_JOINTS,
    action=_JOINTS,
)
LIBERO = Embodiment(
    robot="panda",
    fps=20,
    cameras=(Camera(name="front"), Camera(name="wrist", view="wrist")),
    state=(),
    action=(
        Part(name="pos", size=3, meaning="position_delta", unit="m"),
        Part(name="rot6d", size=6, meaning="rotation_delta", rotation="rot6d"),
        Part(name="gripper", size=1, meaning="gripper", unit="fraction", open=1, closed=0),
    ),
)
TASKS = ("put the marker in the cup", "close the top drawer of the cabinet", "fold the towel")


def footage(frames, size, rng):
    """A slow pan over a smooth, textured scene, which costs a codec about what a camera's picture does."""
    from PIL import Image

    height, wide = size[0], size[1] + frames
    coarse = Image.fromarray(rng.integers(30, 226, (height // 16 + 2, wide // 16 + 2, 3), np.uint8))
    scene = np.asarray(coarse.resize((wide, height), Image.BICUBIC)) + rng.normal(0, 3, (height, wide, 1))
    scene = scene.clip(0, 255).astype(np.uint8)
    return (scene[:, t : t + size[1]] for t in range(frames))


def episode(embodiment, frames, size, task, rng):
    def wander(parts):
        steps = (
            rng.normal(0, 0.05, (frames, width(parts))) * (np.arange(frames) % 16 < 11)[:, None]
        )  # with pauses
        return (rng.uniform(0.2, 0.8, width(parts)) + steps.cumsum(axis=0)).astype(np.float32)

    columns = {
        key: wander(parts) for key, parts in ((ACTION, embodiment.action), (STATE, embodiment.state)) if parts
    }
    return Episode(task, columns, {camera.name: footage(frames, size, rng) for camera in embodiment.cameras})


def write(root, embodiment, episodes):
    folders = []
    for number, one in enumerate(episodes):
        folders.append(root / f".staged/{number}")
        staging.stage(one, str(number), embodiment.fps, folders[-1])
    writer.assemble(
        root, [(folder, staging.read_summary(folder)) for folder in folders], SideFile(embodiment=embodiment)
    )
    shutil.rmtree(root / ".staged")
    return root


def make_dataset(root, embodiment, episodes, frames, size):
    rng = np.random.default_rng(0)
    return write(
        root, embodiment, (episode(embodiment, frames, size, TASKS[i % 3], rng) for i in range(episodes))
    )
