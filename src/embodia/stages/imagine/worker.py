"""What a worker of `imagine` runs: it rolls episodes out, and stages or scores each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from embodia.checkpoints.loading import PolicyCache
from embodia.checkpoints.policy_ref import StoredPolicy
from embodia.datasets.convert import staging
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE, BadEpisode, Episode, Generated
from embodia.datasets.video.preview import Preview
from embodia.embodiment import Embodiment, gripper_conversion
from embodia.errors import InputError
from embodia.platform.cluster import worker_pool
from embodia.platform.storage.files import check_shared, write_json
from embodia.platform.storage.output import BOOKKEEPING
from embodia.policies import ChunkPrediction, ChunkRequest, PredictionMode, WorldModel
from embodia.schema import Schema
from embodia.stages.imagine import episodes, scoring
from embodia.stages.imagine.episodes import Imagined, Real
from embodia.stages.imagine.scoring import MODEL, Errors
from embodia.stages.imagine.sources import Recorded, Videos, open_data

OUTCOMES = f"{BOOKKEEPING}/outcomes"
SECONDS_PER_PASS = 3600  # after which a worker counts as hung; the first also loads and compiles the model


@dataclass(frozen=True)
class Order:
    """What all workers are told."""

    policy: StoredPolicy
    robot: int
    mode: PredictionMode
    seed: int
    data: str
    card: str | None
    task: str | None
    state: episodes.State
    made: Embodiment  # the output's

    def world_model(self) -> WorldModel:
        """Build the world model, which reads no weights."""
        return world_model_of(self.policy, self.robot)


def world_model_of(policy: StoredPolicy, robot: int) -> WorldModel:
    """Return a policy as a world model of one of its robots, or refuse a policy that predicts no video."""
    model = policy.spec.kind.world_model(policy.spec, robot)
    if model is None:
        raise InputError(
            f"{policy.name} is a {policy.spec.type} policy, which predicts no video. "
            "Give one that does, such as a Cosmos3 one."
        )
    return model


@dataclass(frozen=True)
class ImagineTask:
    episode: int
    written: bool
    scored: bool
    shown: bool


class Outcome(Schema):
    version: int = 1
    refusal: str | None = None
    task: str = ""
    steps: int = 0
    errors: Errors = Field(default_factory=dict)
    preview: Preview | None = None


def outcome_file(out: Path, episode: int) -> Path:
    return out / OUTCOMES / f"{episode}.json"


def staged_folder(out: Path, episode: int) -> Path:
    return out / BOOKKEEPING / f"episodes/{episode}"


class Imaginer:
    def __init__(self, order: Order, out: Path, source: Recorded | Videos | None = None) -> None:
        check_shared(out)
        self._out = out
        worker_pool.expect(worker_pool.WORKER, SECONDS_PER_PASS)
        self._order = order
        self._robot = order.policy.embodiments[order.robot]
        self._model = order.world_model()
        if source is None:
            data = open_data(order.data, order.card)
            if isinstance(data, Dataset):
                source = Recorded(data, order.task)
            else:
                source = Videos(data, self._robot, self._model, order.task)
        self._source = source
        self._policy = PolicyCache().load(order.policy)
        its = source.embodiment
        self._actions = gripper_conversion(its.action, self._robot.action)
        self._states = gripper_conversion(its.state, self._robot.state if its.state else ())
        if isinstance(source, Recorded):
            self._mean_action = source.dataset.rows[ACTION].mean(axis=0, dtype=np.float64)

    def __call__(self, jobs: Sequence[ImagineTask]) -> int:
        try:
            outcomes = self._imagine(jobs)
        except BadEpisode as error:
            if len(jobs) > 1:
                return sum(self([job]) for job in jobs)
            outcomes = [Outcome(refusal=str(error))]
        for job, outcome in zip(jobs, outcomes, strict=True):
            write_json(outcome_file(self._out, job.episode), outcome)
        return len(jobs)

    def _imagine(self, jobs: Sequence[ImagineTask]) -> list[Outcome]:
        reals = [self._source.open(job.episode, self._order.seed) for job in jobs]
        if min(real.frames for real in reals) < 2:
            raise BadEpisode("it has only one frame.")
        asked = [
            replace(real, states=self._states(real.states), actions=self._actions(real.actions))
            if isinstance(self._source, Recorded)
            else real
            for real in reals
        ]
        rolled = episodes.roll(self._predict, self._order.mode, self._robot, self._model, asked)
        return [self._settle(*each) for each in zip(jobs, reals, rolled, strict=True)]

    def _predict(self, questions: Sequence[ChunkRequest]) -> list[ChunkPrediction]:
        worker_pool.expect(worker_pool.WORKER, SECONDS_PER_PASS)
        return self._model.predict(self._policy, self._order.mode, questions)

    def _settle(self, job: ImagineTask, real: Real, imagined: Imagined) -> Outcome:
        if self._order.mode == "forward_dynamics":
            imagined = replace(imagined, actions=real.actions)
        else:
            imagined = replace(imagined, actions=self._actions.inverse(imagined.actions))
        if job.written:
            episode, folder = self._episode(job, real, imagined), staged_folder(self._out, job.episode)
            staging.stage(episode, self._source.name(job.episode), self._order.made.fps, folder)
        return Outcome(
            task=real.task if job.shown else "",
            steps=len(imagined.actions),
            errors=self._errors(real, imagined) if job.scored else {},
            preview=self._preview(real, imagined) if job.shown else None,
        )

    def _episode(self, job: ImagineTask, real: Real, imagined: Imagined) -> Episode:
        order, source, frames = self._order, self._source, len(imagined.actions)
        columns = {ACTION: imagined.actions}
        if order.state == "recorded":
            columns[STATE] = real.states[:frames]
        elif order.state == "commanded" and imagined.states is not None:
            columns[STATE] = self._states.inverse(imagined.states)
        ranges = None if order.mode == "policy" else source.label(job.episode, "keep_ranges")
        return Episode(
            task=real.task,
            columns=columns,
            cameras={
                camera.name: self._footage(camera.name, real, imagined) for camera in order.made.cameras
            },
            success=source.label(job.episode, "success") if imagined.pictures is None else None,
            embodiment=order.made,
            keep_ranges=ranges and [(start, min(end, frames)) for start, end in ranges if start < frames],
            generated=Generated(
                mode=order.mode,
                checkpoint=order.policy.name,
                identity=order.policy.checkpoint.identity
                if order.policy.checkpoint
                else order.policy.identity,
                data=source.location,
                fingerprint=source.fingerprint,
                episode=job.episode,
                state=order.state,
            ),
        )

    def _footage(self, camera: str, real: Real, imagined: Imagined) -> Iterator[np.ndarray]:
        recorded = real.footage[camera]()
        if imagined.pictures is None:
            yield from (next(recorded) for _ in imagined.actions)
            return
        yield next(recorded)
        size = self._source.picture_size(camera)
        for frame in imagined.pictures[1:]:
            yield self._model.crop(frame, camera, size)

    def _errors(self, real: Real, imagined: Imagined) -> Errors:
        its = self._source.embodiment
        errors: Errors = {}
        if imagined.pictures is not None:
            errors |= scoring.video_errors(imagined.pictures, real.seen(self._model))
        if self._order.mode != "forward_dynamics":
            guesses: dict[str, Any] = {MODEL: imagined.actions, "mean_action": self._mean_action}
            if self._model.reads_state and episodes.commands_its_state(its):
                guesses["standing_still"] = episodes.recode(real.states[imagined.told], its.state, its.action)
            errors |= scoring.action_errors(guesses, real.actions[: len(imagined.actions)], its.action)
        return errors

    def _preview(self, real: Real, imagined: Imagined) -> Preview:
        preview, frames = Preview(), len(imagined.actions)
        scoring.add_frames(preview, "Real", real.seen(self._model), frames)
        if imagined.pictures is not None:
            scoring.add_frames(preview, "Predicted", imagined.pictures, frames)
        if self._order.mode != "forward_dynamics":
            actions = {"predicted": imagined.actions} | (
                {"real": real.actions[:frames]} if real.actions.size else {}
            )
            scoring.add_actions(preview, actions, self._order.made.action)
        return preview
