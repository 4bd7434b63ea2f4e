"""This module describes other projects' robot clients: what each one sends, and what it does with a reply.

None of them says who it is or which actions it expects, so a client is recognised by its keys.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embodia.embodiment import Orientation, Part, Parts
from embodia.policies.remote import messages, pictures

OWN_KEYS = "embodia"  # as --client, this takes no request for one of the clients below

_SENT_SIZE = (224, 224)  # openpi's examples pad each picture to this
_TILES = ("top tile", "lower left tile", "lower right tile")


@dataclass(frozen=True)
class Client:
    """A client is a program that sends one robot's observations under fixed keys, and executes the reply."""

    name: str  # for --client
    title: str  # for messages
    fps: float
    cameras: tuple[str, ...]  # the keys of the pictures that it may send
    least_cameras: int  # it always sends this many of them, from the first on
    camera_size: tuple[int, int]  # the height and the width of its cameras' pictures before it pads them
    state_keys: Mapping[str, int]  # each key with its number of values, in the order of `state`
    state: Parts
    action: Parts
    steps: int  # the actions that it needs in a reply
    refuses_more_steps: bool = False
    orientation: Orientation = "upright"  # of its pictures
    advice: str = "Serve a policy that was trained on that robot's data."

    def has_keys_of(self, message: Mapping[str, Any]) -> bool:
        """Tell whether a request has this client's keys."""
        has_other_state = messages.STATE in message and messages.STATE not in self.state_keys
        always_sent = {*self.cameras[: self.least_cameras], *self.state_keys}
        return always_sent <= messages.flattened(message).keys() and not has_other_state

    def pictures(self, message: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Decode the pictures of a request, by their keys. A tiled picture gives one for each tile."""
        sent = messages.flattened(message)
        found = {key: pictures.read(key, sent[key]) for key in self.cameras if key in sent}
        if self.cameras == (messages.TILED,):
            return dict(zip(_TILES, pictures.untiled(messages.TILED, found[messages.TILED]), strict=True))
        return found

    def has_sizes_of(self, message: Mapping[str, Any]) -> bool:
        """Tell whether a request's pictures are of the size that this client sends as it is shipped."""
        sizes = {picture.shape[:2] for picture in self.pictures(message).values()}
        return self.cameras == (messages.TILED,) or sizes == {_SENT_SIZE}


def is_wrist(key: str) -> bool:
    """Tell whether a client's picture comes from a camera on a wrist."""
    return "wrist" in key or key == _TILES[0]


_PANDA_GRIPPER = Part(name="gripper", size=1, meaning="gripper", open=0, closed=1)
_PANDA = (Part(name="joint", size=7, meaning="joint_position", unit="rad"), _PANDA_GRIPPER)
_ALOHA_ARM = (
    Part(name="joints", size=6, meaning="joint_position", unit="rad"),
    Part(name="gripper", size=1, meaning="gripper", open=1, closed=0),
)

DROID = Client(
    name="droid",
    title="openpi's DROID example",
    fps=15,
    cameras=tuple(messages.DROID_CAMERAS),
    least_cameras=2,
    camera_size=(720, 1280),
    state_keys={messages.JOINTS: 7, messages.GRIPPER: 1},
    state=_PANDA,
    # Velocities cannot be derived from positions, as each would depend on where the arm then really is.
    action=(Part(name="joint", size=7, meaning="joint_velocity"), _PANDA_GRIPPER),
    steps=10,
    refuses_more_steps=True,
    advice=(
        "The example executes joint velocities. To execute positions, create its RobotEnv with "
        'action_space="joint_position", remove its np.clip and its assertion of the shape, and serve with '
        "--client droid-positions. RoboLab's pi0 client needs only that flag."
    ),
)
# It sends the very same keys. It never gets 10 actions, so an unchanged example stops at its own assertion.
DROID_POSITIONS = replace(
    DROID,
    name="droid-positions",
    title="a DROID client that executes joint positions",
    action=_PANDA,
    steps=15,
    refuses_more_steps=False,
    advice=Client.advice,
)
ROBOLAB = replace(
    DROID_POSITIONS,
    name="robolab",
    title="RoboLab's Cosmos3 client",
    cameras=(messages.TILED,),
    least_cameras=1,
    steps=32,
)
ALOHA = Client(
    name="aloha",
    title="openpi's ALOHA example",
    fps=50,
    cameras=("images/cam_high", "images/cam_low", "images/cam_left_wrist", "images/cam_right_wrist"),
    least_cameras=1,
    camera_size=(480, 640),
    state_keys={"state": 14},
    state=_ALOHA_ARM * 2,
    action=_ALOHA_ARM * 2,
    steps=25,
)
LIBERO = Client(
    name="libero",
    title="openpi's LIBERO example",
    fps=20,
    cameras=("observation/image", "observation/wrist_image"),
    least_cameras=2,
    camera_size=(256, 256),
    state_keys={messages.STATE: 8},
    state=(
        Part(name="position", size=3, meaning="position", unit="m"),
        Part(name="rotation", size=3, meaning="rotation", unit="rad", rotation="axis_angle"),
        Part(name="fingers", size=2, meaning="other", unit="m"),
    ),
    action=(
        Part(name="position", size=3, meaning="position_delta", unit="0.05 m"),
        Part(name="rotation", size=3, meaning="rotation_delta", unit="0.5 rad", rotation="axis_angle"),
        Part(name="gripper", size=1, meaning="gripper", open=-1, closed=1),
    ),
    steps=5,
    orientation="mirrored",  # it turns LIBERO's pictures, which are upside down, by 180 degrees
    advice="Serve a policy that was trained on data with the card libero.",
)

# Of two clients with the same keys, the first is assumed unless the user names the other.
CLIENTS = {client.name: client for client in (DROID, DROID_POSITIONS, ROBOLAB, ALOHA, LIBERO)}
