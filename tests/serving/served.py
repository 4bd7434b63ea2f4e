"""A server in this process, with a policy that notes what it is told, and the robots of openpi's examples."""

from contextlib import closing, contextmanager

import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from embodia.datasets.card import load_card
from embodia.embodiment import Camera, Embodiment, Part, width
from embodia.policies.remote.metadata import ServerMetadata
from embodia.serving import access
from embodia.serving.background import in_background
from embodia.serving.batcher import Batcher
from embodia.serving.server import Server
from embodia.serving.settings import Rules

DROID = load_card("droid").embodiment
LIBERO = load_card("libero").embodiment
_ARM = (
    Part(name="joints", size=6, meaning="joint_position", unit="rad"),
    Part(name="gripper", size=1, meaning="gripper", unit="fraction", open=1, closed=0),
)
ALOHA = Embodiment(
    robot="aloha",
    fps=50,
    cameras=(
        Camera(name="top"),
        Camera(name="right_wrist", view="wrist"),
        Camera(name="left_wrist", view="wrist"),
    ),
    state=_ARM * 2,
    action=_ARM * 2,
)


def changed(embodiment, vector, index, **values):
    """Return an embodiment with other values in one part of its state or its action."""
    parts = list(getattr(embodiment, vector))
    parts[index] = parts[index].model_copy(update=values)
    return embodiment.model_copy(update={vector: tuple(parts)})


DROID_VELOCITIES = changed(DROID, "action", 0, meaning="joint_velocity", unit="unknown")


class Counting:
    """Every value in row n of its chunks is n / 100."""

    def __init__(self, embodiment, length):
        self.chunk = np.tile(np.arange(length, dtype=np.float32)[:, None] / 100, width(embodiment.action))
        self.told = []

    def __call__(self, situations):
        self.told += situations
        return np.stack([self.chunk] * len(situations))

    @property
    def seen(self):
        return self.told[-1].history[-1]

    def connect(self):
        return WebsocketClientPolicy("127.0.0.1", self.port)

    def infer(self, request):
        return self.connect().infer(request)


@contextmanager
def serving(embodiment, length=32, executed=4, profile=None, tls=None, **rules):
    policy = Counting(embodiment, length)
    metadata = ServerMetadata(
        identity="abc",
        step=1,
        embodiment=embodiment,
        past=0,
        chunk_length=length,
        executed_length=executed,
        profile=profile,
        limits=rules["limits"].describe() if rules.get("limits") else None,
    )
    with access.bind("127.0.0.1", 0, None) as bound, closing(Batcher(policy)) as batcher:
        policy.port = bound.getsockname()[1]
        with in_background(Server(batcher, metadata, None, Rules(**rules), tls).listening(bound)):
            yield policy
