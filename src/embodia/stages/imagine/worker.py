"""What a worker of `imagine` runs: it rolls episodes out, and stages or scores each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from pydantic import Field

from embodia.checkpoints.loading import PolicyCache, StoredPolicy
from embodia.datasets.convert import staging
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE, BadEpisode, Episode, Generated
from embodia.embodiment import Embodiment, gripper_conversion
from embodia.platform.cluster import worker_pool
from embodia.platform.storage.files import check_shared, write_json
from embodia.platform.storage.output import BOOKKEEPING
from embodia.policies.cosmos3.policy import Cosmos3Policy
from embodia.policies.cosmos3.settings import Mode
from embodia.policies.cosmos3.transforms.transform import Transform
from embodia.policies.cosmos3.world_model import Answer, Question, WorldModel
from embodia.schema import Schema
from embodia.stages.imagine import episodes as rollout
from embodia.stages.imagine import scoring
from embodia.stages.imagine.episodes import Imagined, Real
from embodia.stages.imagine.scoring import MODEL, Errors
from embodia.stages.imagine.sources import Recorded, Videos, open_data
from embodia.tools.inspect.web_page import Preview

OUTCOMES = f"{BOOKKEEPING}/outcomes"
SECONDS_PER_PASS = 3600  # after which a worker counts as hung; the first also loads and compiles the model


@dataclass(frozen=True)
class Order:
    """What all workers are told."""

    policy: StoredPolicy
    robot: int
    mode: Mode
    seed: int
    data: str
    card: str | None
    task: str | None
    state: rollout.State
    made: Embodiment  # the output's
    out: Path

    @property
    def transform(self) -> Transform:
        return Transform(self.policy.spec.robots[self.robot], self.policy.spec.settings["chunk"])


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
    def __init__(self, order: Order, source: Recorded | Videos | None = None) -> None:
        check_shared(order.out)
        worker_pool.expect(worker_pool.WORKER, SECONDS_PER_PASS)
        robot = order.policy.spec.robots[order.robot]
        if source is None:
            data = open_data(order.data, order.card)
            source = (
                Recorded(data, order.task) if isinstance(data, Dataset) else Videos(data, robot, order.task)
            )
        self._order, self._source, self._robot = order, source, robot.embodiment
        self._model = WorldModel(
            cast(Cosmos3Policy, PolicyCache().load(order.policy)), order.robot, order.mode
        )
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
            write_json(outcome_file(self._order.out, job.episode), outcome)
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
        rolled = rollout.roll(self._predict, self._order.mode, self._robot, self._model.transform, asked)
        return [self._settle(*each) for each in zip(jobs, reals, rolled, strict=True)]

    def _predict(self, questions: Sequence[Question]) -> list[Answer]:
        worker_pool.expect(worker_pool.WORKER, SECONDS_PER_PASS)
        return self._model(questions)

    def _settle(self, job: ImagineTask, real: Real, imagined: Imagined) -> Outcome:
        if self._order.mode == "forward_dynamics":
            imagined = replace(imagined, actions=real.actions)
        else:
            imagined = replace(imagined, actions=self._actions.inverse(imagined.actions))
        if job.written:
            episode, folder = self._episode(job, real, imagined), staged_folder(self._order.out, job.episode)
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
                identity=order.policy.identity,
                data=source.location,
                fingerprint=source.fingerprint,
                episode=job.episode,
                state=order.state,
            ),
        )

    def _footage(self, camera: str, real: Real, imagined: Imagined) -> Iterator[np.ndarray]:
        transform, recorded = self._model.transform, real.footage[camera]()
        if imagined.pictures is None:
            yield from (next(recorded) for _ in imagined.actions)
            return
        yield next(recorded)
        view, size = transform.convention.cameras.index(camera), self._source.picture_size(camera)
        for picture in imagined.pictures[1:]:
            yield transform.canvas.cut(torch.tensor(picture)[None], view, size)[0].numpy()

    def _errors(self, real: Real, imagined: Imagined) -> Errors:
        transform, its = self._model.transform, self._source.embodiment
        errors: Errors = {}
        if imagined.pictures is not None:
            errors |= scoring.video_errors(imagined.pictures, real.seen(transform))
        if self._order.mode != "forward_dynamics":
            guesses: dict[str, Any] = {MODEL: imagined.actions, "mean_action": self._mean_action}
            if transform.convention.reads_state and rollout.commands_its_state(its):
                guesses["standing_still"] = rollout.recode(real.states[imagined.told], its.state, its.action)
            errors |= scoring.action_errors(guesses, real.actions[: len(imagined.actions)], its.action)
        return errors

    def _preview(self, real: Real, imagined: Imagined) -> Preview:
        preview, frames = Preview(), len(imagined.actions)
        scoring.add_frames(preview, "Real", real.seen(self._model.transform), frames)
        if imagined.pictures is not None:
            scoring.add_frames(preview, "Predicted", imagined.pictures, frames)
        if self._order.mode != "forward_dynamics":
            actions = {"predicted": imagined.actions} | (
                {"real": real.actions[:frames]} if real.actions.size else {}
            )
            scoring.add_actions(preview, actions, self._order.made.action)
        return preview
