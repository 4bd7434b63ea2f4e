"""This module holds the worker that predicts recorded episodes, and stores each prediction."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from embodia.checkpoints.loading import PolicyCache
from embodia.checkpoints.policy_ref import PolicyRef, recorded_profile
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode_view import EpisodeView
from embodia.embodiment import Embodiment, Situation
from embodia.eval import open_loop
from embodia.eval.open_loop import Prediction
from embodia.platform.cluster import model_workers, worker_pool
from embodia.platform.storage.files import replacing
from embodia.policies.base_model import digest

FOLDER = "predictions"  # in the output, with a folder for each policy's identity


@dataclass(frozen=True)
class PredictionJob:
    """A job asks one policy for one episode's actions."""

    policy: PolicyRef
    robot: tuple[int, Embodiment]  # the index and the embodiment of the policy's robot
    episode: int
    seed: int
    file: Path

    def stored(self) -> Prediction:
        """Read the prediction that a worker has made."""
        tensors = load(self.file.read_bytes())
        return Prediction(tensors["actions"], int(tensors["horizon"][0]))


def episode_stamps(dataset: Dataset, episodes: Iterable[int]) -> dict[int, str]:
    """Hash what a policy is shown of each episode, so that an edit repeats only what it changes."""
    stamps = {}
    for episode in episodes:
        view = EpisodeView(dataset, episode)
        videos = [dataset.video_stamp(camera.name, episode) for camera in dataset.embodiment.cameras]
        embodiment = dataset.embodiment.model_dump(mode="json")
        stamps[episode] = digest([embodiment, view.task, len(view), view.states.tolist(), videos])
    return stamps


def prediction_file(out: Path, policy: PolicyRef, robot: int, episode: int, seed: int, stamp: str) -> Path:
    """Return where a prediction is stored."""
    return out / FOLDER / policy.identity / f"{episode}-{digest([robot, seed, stamp])}.safetensors"


class PredictionWorker:
    """A prediction worker keeps one model loaded, with the weights that `serve` would use."""

    def __init__(self, dataset: Dataset, compile: bool | None) -> None:
        self._dataset = dataset
        self._cache = PolicyCache(compile=compile)

    def __call__(self, job: PredictionJob) -> None:
        policy = self._cache.load(job.policy)
        index, embodiment = job.robot

        def act(situation: Situation) -> np.ndarray:
            worker_pool.expect(worker_pool.WORKER, model_workers.TIMEOUT_SECONDS)
            return policy.act(index, [situation])[0]

        episode = EpisodeView(self._dataset, job.episode)
        profile = recorded_profile(job.policy, embodiment)
        prediction = open_loop.predict(act, embodiment, job.policy.past, episode, job.seed, profile)
        with replacing(job.file) as scratch:
            scratch.write_bytes(
                save({"actions": prediction.actions, "horizon": np.array([prediction.horizon])})
            )
