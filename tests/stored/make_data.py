"""This module makes an archive's recordings and data sets, in the current folder."""

from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest

import embodia
from embodia.datasets.clicks import Click
from embodia.datasets.dataset import Dataset
from embodia.datasets.origin import Origin
from embodia.embodiment import Observation
from embodia.platform import cluster
from embodia.platform.cluster import worker_pool
from embodia.tools.view import clicking
from tests.datasets.helpers import numbered, write_aloha
from tests.eval import toy
from tests.stored.commands import round_times

CURATED = "data/curated"


def curated(log):
    """A data set with every kind of edit, a file that was set aside, and an episode that its source lost."""
    for number in range(6):
        write_aloha(Path(f"sessions/episode_{number}.hdf5"), steps=11 + number, seed=10 + number)
    Path("sessions/episode_9.hdf5").write_text("cut off")
    round_times()
    embodia.ingest("sessions", CURATED, task="Fold the towel")
    Path("sessions/episode_5.hdf5").replace("sessions/episode_4.hdf5")
    embodia.ingest("sessions", CURATED, task="Fold the towel")
    embodia.edit(CURATED, episodes="1-3,5", subtask=["0:lift the red cube", "6:push the blue ball"])
    embodia.edit(CURATED, episodes=0, drop=True)
    embodia.edit(CURATED, episodes=1, trim="2:11")
    embodia.edit(CURATED, episodes=2, task="Fold the cloth")
    embodia.edit(CURATED, episodes=2, outcome="failure")
    embodia.edit(CURATED, episodes=3, hold_out=True)
    click = clicking.ClickChange(camera="cam_high", add=Click(frame=4, x=0.25, y=0.5))
    clicking.change(Dataset(CURATED), 2, click)  # as the page of `view` does
    log.command("ingest", CURATED, source="sessions", task="Fold the towel")
    log.command("export", "data/exported", policy=CURATED)
    log.datasets(CURATED, "data/exported")


def derived(log):
    log.command("augment", "data/augmented", dataset=CURATED, mode="background", model="./models/sam2")
    log.command("imagine", "data/imagined", policy="./out/train", data=CURATED, mode="policy", limit=1)
    log.datasets("data/augmented", "data/imagined")


def simulated(log):
    """An expert's episode in ManiSkill with its subtasks, a replay of it, and a recording of Gymnasium."""
    from embodia.simulators.gym import recorder

    class InProcess:
        def __init__(self, build, *_, **__):
            self.worker, self.close = build(), lambda: None

        def results(self, jobs, _):
            return map(self.worker, jobs)

    task = "maniskill:PickCube-v1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker_pool, "WorkerPool", InProcess)
        patch.setattr(cluster, "count", lambda resource: int(resource == "CPU"))
        options = {"episodes": 1, "overrides": {"simulator.light_meshes": True}}
        embodia.record(task, "simulated/expert", **options)
        embodia.record(task, "simulated/replays", source="simulated/expert", **options)
    for file in Path("simulated").glob("*/*.h5"):
        _shrink_pictures(file)

    Path("simulated/gym").mkdir()
    steps = [
        recorder.Step(Observation({"eye": numbered(step)}, np.float32([step])), np.float32([step + 1]), 0.0)
        for step in range(4)
    ]
    origin = Origin("gym:Line-v0", "nominal", 7)
    recorder.append(Path("simulated/gym/trajectory_7.hdf5"), steps, toy.POINT, origin, "Reach 4")
    for name in ("expert", "replays", "gym"):
        log.command("ingest", f"data/{name}", source=f"simulated/{name}")
        log.datasets(f"data/{name}")


def _shrink_pictures(file):
    """Keep every eighth row and column. Only a new file gives the room back."""
    smaller = file.with_suffix(".smaller")
    with h5py.File(file) as old, h5py.File(smaller, "w") as new:

        def copy(name, item):
            if isinstance(item, h5py.Dataset):
                new[name] = item[:, ::8, ::8] if name.endswith("/rgb") else item[()]
            else:
                new.require_group(name)
            new[name].attrs.update(item.attrs)

        old.visititems(copy)
    smaller.replace(file)


def driven(log):
    """A drive of the mock arm, in which a person takes over."""
    from tests import driving
    from tests.drive_bench import Bench

    with pytest.MonkeyPatch.context() as patch, driving.server() as server:
        bench = Bench(patch, Path.cwd())
        script = [("Episode 0", 1, "\n"), ("Driving", 20, "\t"), ("You drive", 3, "s"), ("Episode 1", 1, "q")]
        with closing(bench.operator):
            bench.drive(server, script=script, at_terminal=True, teleop="mock_leader", episodes=1)
    log.datasets("drive")
