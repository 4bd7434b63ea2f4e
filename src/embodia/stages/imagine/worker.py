"""This module holds the worker of `imagine`, which rolls episodes out, and stages or scores each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from embodia.checkpoints.loading import PolicyCache
from embodia.checkpoints.policy_ref import StoredPolicy
from embodia.datasets.convert import staging
from embodia.datasets.corrections import INTERVENTION
from embodia.datasets.episode import ACTION, STATE, BadEpisode, Episode, Generated
from embodia.datasets.episode_view import mean_action
from embodia.datasets.video.preview import Preview
from embodia.embodiment import Embodiment, gripper_conversion
from embodia.errors import InputError
from embodia.platform.cluster import model_workers, worker_pool
from embodia.platform.storage.files import check_shared, write_json
from embodia.policies import ChunkPrediction, ChunkRequest, PredictionMode, WorldModel
from embodia.stages import derived
from embodia.stages.imagine import episodes, scoring
from embodia.stages.imagine.episodes import PredictedEpisode, SourceEpisode, StateSource
from embodia.stages.imagine.scoring import MODEL, Errors
from embodia.stages.imagine.sources import DatasetSource, episode_source, open_data


@dataclass(frozen=True)
class ImaginePlan:
    """A plan holds the settings that all workers share."""

    policy: StoredPolicy
    robot_index: int  # among the policy's robots
    mode: PredictionMode
    seed: int
    data: str
    card: str | None
    task: str | None  # the instruction for episodes that have none
    state: StateSource
    output_embodiment: Embodiment

    @property
    def robot(self) -> Embodiment:
        """The embodiment that the policy was trained on."""
        return self.policy.embodiments[self.robot_index]

    def world_model(self) -> WorldModel:
        """Build the world model, which reads no weights."""
        return world_model_of(self.policy, self.robot_index)


def world_model_of(policy: StoredPolicy, robot_index: int) -> WorldModel:
    """Return a policy as a world model of one of its robots, or refuse a policy that predicts no video."""
    model = policy.spec.kind.world_model(policy.spec, robot_index)
    if model is None:
        raise InputError(
            f"{policy.name} is a {policy.spec.type} policy, which predicts no video. "
            "Give one that does, such as a Cosmos3 one."
        )
    return model


@dataclass(frozen=True)
class ImagineTask:
    """A task names a real episode to roll out, and says what becomes of the prediction."""

    episode: int
    written: bool  # into the new data set
    scored: bool
    shown: bool  # in the report


class Outcome(derived.Outcome):
    """This outcome also holds the errors of an episode that is scored."""

    steps: int = 0
    errors: Errors = Field(default_factory=dict)


class ImagineWorker:
    """A worker holds a copy of the model, and works through batches of episodes."""

    def __init__(self, plan: ImaginePlan, out: Path) -> None:
        check_shared(out)
        self._out = out
        worker_pool.expect(worker_pool.WORKER, model_workers.TIMEOUT_SECONDS)
        self._plan = plan
        self._robot = plan.robot
        self._model = plan.world_model()
        source = episode_source(open_data(plan.data, plan.card), self._robot, self._model, plan.task)
        self._source = source
        self._policy = PolicyCache().load(plan.policy)
        # The source's grippers may be scaled otherwise than the policy's. These convert to the policy's.
        recorded = source.embodiment
        self._convert_actions = gripper_conversion(recorded.action, self._robot.action)
        self._convert_states = gripper_conversion(recorded.state, self._robot.state if recorded.state else ())
        if isinstance(source, DatasetSource):
            self._mean_action = mean_action(source.dataset, source.episodes)

    def __call__(self, tasks: Sequence[ImagineTask]) -> int:
        """Store an outcome for each task, and return how many there were."""
        try:
            outcomes = self._run_batch(tasks)
        except BadEpisode as error:
            if len(tasks) > 1:  # one at a time, so that only the bad episode is set aside
                return sum(self([task]) for task in tasks)
            outcomes = [Outcome(refusal=str(error))]
        for task, outcome in zip(tasks, outcomes, strict=True):
            write_json(derived.outcome_file(self._out, task.episode), outcome)
        return len(tasks)

    def _run_batch(self, tasks: Sequence[ImagineTask]) -> list[Outcome]:
        real_episodes = [self._source.open(task.episode, self._plan.seed) for task in tasks]
        if min(real.frames for real in real_episodes) < 2:
            raise BadEpisode("it has only one frame.")
        converted = [self._in_policy_units(real) for real in real_episodes]
        predictions = episodes.roll(self._predict, self._plan.mode, self._robot, self._model, converted)
        return [
            self._finish(task, real, predicted)
            for task, real, predicted in zip(tasks, real_episodes, predictions, strict=True)
        ]

    def _in_policy_units(self, real: SourceEpisode) -> SourceEpisode:
        if not isinstance(self._source, DatasetSource):
            return real
        return replace(
            real, states=self._convert_states(real.states), actions=self._convert_actions(real.actions)
        )

    def _predict(self, requests: Sequence[ChunkRequest]) -> list[ChunkPrediction]:
        worker_pool.expect(worker_pool.WORKER, model_workers.TIMEOUT_SECONDS)
        return self._model.predict(self._policy, self._plan.mode, requests)

    def _finish(self, task: ImagineTask, real: SourceEpisode, predicted: PredictedEpisode) -> Outcome:
        """Bring the actions back to the source's units, and stage, score and preview as the task asks."""
        if self._plan.mode == "forward_dynamics":
            predicted = replace(predicted, actions=real.actions)
        else:
            predicted = replace(predicted, actions=self._convert_actions.inverse(predicted.actions))
        if task.written:
            episode = self._generated_episode(task.episode, real, predicted)
            folder = derived.staged_folder(self._out, task.episode)
            staging.stage(episode, self._source.name(task.episode), self._plan.output_embodiment.fps, folder)
        return Outcome(
            task=real.task if task.shown else "",
            steps=len(predicted.actions),
            errors=self._errors(real, predicted) if task.scored else {},
            preview=self._preview(real, predicted) if task.shown else None,
        )

    def _generated_episode(self, index: int, real: SourceEpisode, predicted: PredictedEpisode) -> Episode:
        """Return the episode for the new data set, with those labels of the real one that still hold."""
        plan = self._plan
        frames = len(predicted.actions)
        columns = {ACTION: predicted.actions}
        if plan.state == "recorded":
            columns[STATE] = real.states[:frames]
        elif plan.state == "commanded" and predicted.states is not None:
            columns[STATE] = self._convert_states.inverse(predicted.states)
        interventions = None if plan.mode == "policy" else self._source.interventions(index)
        if interventions is not None:  # or `data.corrections` would take a policy's mistakes for a person's
            columns[INTERVENTION] = interventions[:frames]
        keep_ranges = None if plan.mode == "policy" else self._source.label(index, "keep_ranges")
        if keep_ranges:
            keep_ranges = [(start, min(end, frames)) for start, end in keep_ranges if start < frames]
        cameras = plan.output_embodiment.cameras
        has_real_video = predicted.pictures is None
        return Episode(
            task=real.task,
            columns=columns,
            cameras={camera.name: self._footage(camera.name, real, predicted) for camera in cameras},
            success=self._source.label(index, "success") if has_real_video else None,
            embodiment=plan.output_embodiment,
            keep_ranges=keep_ranges,
            generated=self._provenance(index),
            subtasks=() if plan.mode == "policy" else self._source.subtasks(index),
            copy_of=self._source.copy_of(index),
        )

    def _provenance(self, index: int) -> Generated:
        policy = self._plan.policy
        return Generated(
            mode=self._plan.mode,
            checkpoint=policy.name,
            identity=policy.checkpoint.identity if policy.checkpoint else policy.identity,
            data=self._source.location,
            fingerprint=self._source.fingerprint,
            episode=index,
            state=self._plan.state,
        )

    def _footage(self, camera: str, real: SourceEpisode, predicted: PredictedEpisode) -> Iterator[np.ndarray]:
        """Yield a camera's picture for each action, at the source's size. The first is always real."""
        real_pictures = real.footage[camera]()
        if predicted.pictures is None:
            for _ in predicted.actions:
                yield next(real_pictures)
            return
        yield next(real_pictures)
        size = self._source.picture_size(camera)
        for frame in predicted.pictures[1:]:
            yield self._model.crop(frame, camera, size)

    def _errors(self, real: SourceEpisode, predicted: PredictedEpisode) -> Errors:
        """Return the errors of the model and of the baselines, in whatever the mode predicts."""
        robot = self._source.embodiment
        errors: Errors = {}
        if predicted.pictures is not None:
            errors |= scoring.video_errors(predicted.pictures, real.composed_frames(self._model))
        if self._plan.mode != "forward_dynamics":
            actions: dict[str, Any] = {MODEL: predicted.actions, "mean_action": self._mean_action}
            if self._model.reads_state and episodes.commands_its_state(robot):
                known_states = real.states[predicted.state_frames]
                actions["standing_still"] = episodes.recode(known_states, robot.state, robot.action)
            errors |= scoring.action_errors(actions, real.actions[: len(predicted.actions)], robot.action)
        return errors

    def _preview(self, real: SourceEpisode, predicted: PredictedEpisode) -> Preview:
        preview = Preview()
        frames = len(predicted.actions)
        scoring.add_frames(preview, "Real", real.composed_frames(self._model), frames)
        if predicted.pictures is not None:
            scoring.add_frames(preview, "Predicted", predicted.pictures, frames)
        if self._plan.mode != "forward_dynamics":
            actions = {"predicted": predicted.actions}
            if real.actions.size:
                actions["real"] = real.actions[:frames]
            scoring.add_actions(preview, actions, self._plan.output_embodiment.action)
        return preview
