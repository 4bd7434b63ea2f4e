"""A simulator and policies that cost nothing: a point on a line must reach 1."""

from types import SimpleNamespace

import numpy as np

from embodia.embodiment import Camera, Embodiment, Observation, Part
from embodia.eval.results import Row
from embodia.eval.workers import Block
from embodia.platform import cluster
from embodia.platform.cluster import worker_pool
from embodia.rollout import workers
from embodia.simulators import Setup, Status

_PLACE = (Part(name="x", size=1, meaning="position", unit="m"),)
POINT = Embodiment(robot="point", fps=20, cameras=(Camera(name="eye"),), state=_PLACE, action=_PLACE)
STEPS = 12


class Line:
    def __init__(self, seeds, text="Reach 1"):
        self.instructions, self.places = [text] * len(seeds), [[0.0] for _ in seeds]
        self.looks = [[] for _ in seeds]

    def observe(self, episodes):
        for i in episodes:
            self.looks[i].append(len(self.places[i]) - 1)
        picture = {"eye": np.zeros((15, 15, 3), np.uint8)}
        return [Observation(picture, np.array(self.places[i][-1:], np.float32)) for i in episodes]

    def step(self, episodes, actions):
        for i, action in zip(episodes, actions, strict=True):
            self.places[i].append(float(action[0]))
        return [Status(abs(self.places[i][-1] - 1) < 0.1, len(self.places[i]) > STEPS) for i in episodes]


class Simulator:
    embodiment, variations, latches_success, backend = POINT, ("plain", "dark"), False, "paper"

    def __init__(self, task, options=None):
        self.task = task

    def setup(self):
        return Setup(backend=self.backend, block_size=5, driver="pencil", versions={"toy": "1"})

    def scene_seeds(self, seeds, variation):
        return [10 * seed for seed in seeds]

    def start(self, scene_seeds, variation):
        return Line(scene_seeds, self.task.partition(":")[2])

    def close(self):
        pass


def policy(name):
    """The name `run/7` is that of one which solves the seeds that end in less than 7."""
    step = int(name.rpartition("/")[2])
    return SimpleNamespace(
        name=name,
        identity=f"id{step}",
        step=step,
        past=0,
        embodiments={0: POINT},
        act=lambda _, situations: np.array([[[float(s.seed % 10 < step)]] * 4 for s in situations]),
    )


def rows(checkpoint, outcomes, step=1, variation="plain", first_seed=0):
    about = {"checkpoint": checkpoint, "identity": checkpoint, "step": step, "variation": variation}
    about |= {"task": "toy:line", "instruction": "", "backend": "", "steps": 9, "first_success": None}
    return [
        Row(**about, seed=seed, scene_seed=seed, block=(seed, 1), success=won, success_at_end=won)
        for seed, won in enumerate(map(bool, outcomes), first_seed)
    ]


def without_ray(monkeypatch):
    """The workers run in this process. What it returns tells their `blocks`, and sets which are `broken`."""
    state = SimpleNamespace(blocks=[], broken=lambda block: False, part=worker_pool.WORKER)

    class InProcess:
        size = 1

        def __init__(self, build, *_, **__):
            self.worker, self.close = build(), lambda: None

        def run(self, jobs, key=None, wanted=None):
            for job in filter(wanted, jobs):
                if isinstance(job, Block) and state.broken(job):
                    yield job, worker_pool.Fault(state.part, "<script>", final=True)
                    continue
                if isinstance(job, Block):
                    state.blocks.append(job)
                yield job, self.worker(job)

    monkeypatch.setattr(workers, "WorkerPool", InProcess)
    monkeypatch.setattr(cluster, "count", lambda resource: int(resource == "CPU"))
    return state
