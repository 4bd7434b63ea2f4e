"""A bench that runs `embodia drive` on the mock arm, with a simulated clock and a scripted operator."""

import numpy as np
import pandas as pd

import embodia
from embodia.platform import progress
from embodia.realtime import controller
from embodia.stages.drive import episode, keys, policy_thread, rig, session, stage
from tests import driving
from tests.mock_arm import MockArm


class Bench:
    def __init__(self, monkeypatch, folder):
        self.out = folder / "drive"
        self.clock = driving.Clock()
        self.operator = driving.Operator()
        self._folder = folder
        self._patch = monkeypatch.setattr
        for module in (rig, controller, episode, session):
            self._patch(module, "time", self.clock)
        self._patch(policy_thread, "ThreadPoolExecutor", lambda *_, **__: self.clock)
        self._patch(MockArm, "clock", self.clock)
        self._patch(MockArm, "built", [])
        self._patch(progress.console, "print", lambda text, **_: self.operator.heard.append(text))

    def drive(self, *served, script=None, at_terminal=False, settings=(), robot="mock_arm", **options):
        for module in (keys, stage):
            self._patch(module, "terminal", lambda: self.operator.terminal if at_terminal else None)
        self.operator.script = list(script or [])
        self._patch(MockArm, "on_step", staticmethod(self.operator.on_step))
        overrides = {"seconds": 2, **dict(settings)}
        if options.get("teleop"):
            overrides["teleop.calibration_dir"] = self._folder
        addresses = [one.address for one in served]
        return embodia.drive(addresses, robot, self.out, **{"task": "Wave", **options}, overrides=overrides)

    @property
    def arm(self):
        return MockArm.built[-1]

    @property
    def said(self):
        return "\n".join(self.operator.heard)

    def column(self, name):
        return np.stack(pd.read_parquet(self.out / "data")[name])

    def episodes(self, name):
        return pd.read_parquet(self.out / "meta/episodes")[name].tolist()
