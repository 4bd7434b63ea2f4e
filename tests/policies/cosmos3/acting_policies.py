"""Untrained policies that are ready to act, and situations for them."""

import numpy as np
import torch

from embodia.embodiment import Observation, Situation, width
from embodia.policies import PolicySpec, Robot
from embodia.policies.base_model import BaseModelRef
from embodia.policies.cosmos3.config import MODEL_FILES, RobotSettings
from embodia.policies.cosmos3.define import unnormalised_config
from embodia.policies.cosmos3.settings import Cosmos3Settings
from tests import robots

SIZE = (32, 48)
CHUNK = 8


def spec(model, embodiment=robots.DROID, convention=None, **keys):
    config = unnormalised_config(RobotSettings(canvas=(64, 64)), embodiment, lambda _: SIZE, "")
    robot = Robot(name="robot", embodiment=embodiment, convention=config.model_dump() | (convention or {}))
    settings = Cosmos3Settings(**{"chunk": CHUNK, "sampling_steps": 3} | keys)
    base = BaseModelRef.find(str(model), MODEL_FILES)
    return PolicySpec(type="cosmos3", settings=settings.model_dump(mode="json"), base=base, robots=(robot,))


def policy(model, *arguments, device="cpu", dtype=torch.float32, compiled=False, **keys):
    built = spec(model, *arguments, **keys).build(dtype)
    built.load_for_acting(torch.device(device), None, compiled)
    return built


def situation(seed, embodiment=robots.DROID, **fields):
    rng = np.random.default_rng(seed)
    pictures = {camera.name: rng.integers(0, 256, (*SIZE, 3), np.uint8) for camera in embodiment.cameras}
    now = Observation(pictures, rng.random(width(embodiment.state), np.float32))
    return Situation(**{"task": robots.TASKS[seed % 3], "history": [now], "seed": seed, "step": 5} | fields)
