"""This module holds the worker of an evaluation, which turns rollouts into rows and videos."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from embodia.datasets.video import encoding
from embodia.embodiment import width
from embodia.eval import results
from embodia.eval.planner import EvalPlanner, PlannerWorker, SubtaskRequest
from embodia.eval.results import BlockKey, Planned, Row
from embodia.platform.storage.files import replacing
from embodia.realtime.plan import Answer, Plan
from embodia.rollout import video
from embodia.rollout.disturbances import conditions
from embodia.rollout.workers import Rollout, RolloutRequest, SimulatorWorker, WorkerSettings
from embodia.simulators import Setup

_LOWEST_VIDEO_FPS = 10

type _Ask = Callable[[Any], Any]  # this reaches a `ModelWorker`


@dataclass(frozen=True)
class Describe:
    """This job asks a worker which back end and block size the simulator of a task has there."""

    task: str


@dataclass(frozen=True, kw_only=True)
class Block(RolloutRequest):
    """This job scores one policy on a block of seeds."""

    name: str
    identity: str
    step: int | None

    @property
    def block_key(self) -> BlockKey:
        """The key under which the block's results are stored."""
        return self.identity, self.task, self.variation, self.seeds[0]


@dataclass(frozen=True)
class BlockResult:
    """A worker answers a `Block` with a row for each episode. The actions are already on disk."""

    rows: list[Row]
    setup: Setup
    latencies: list[float]  # seconds for each of the policy's answers
    warnings: set[str]


@dataclass(frozen=True)
class RenderVideos:
    """This job renders some `seeds` of a block that is already scored."""

    block: Sequence[Row]
    seeds: Sequence[int]


class EvalWorker:
    """An evaluation worker runs the three kinds of job, and writes actions and videos under `out`."""

    def __init__(self, out: Path, planner: EvalPlanner | None, settings: WorkerSettings) -> None:
        self._out = out
        self._planner = planner
        self._own_planner = PlannerWorker(planner)
        self._simulators = SimulatorWorker(settings)

    def __call__(self, job: Describe | Block | RenderVideos, ask: _Ask | None = None) -> object:
        """Run a job. A `Describe` gives a `Setup`, a `Block` a `BlockResult`, and a render its own job."""
        if isinstance(job, Describe):
            _, setup = self._simulators.open(job.task)
            return setup
        if isinstance(job, RenderVideos):
            self._render(job)
            return job
        rollout = self._collect(job, ask)
        self._store_actions(job, rollout)
        return BlockResult(_rows(job, rollout), rollout.setup, rollout.latencies, rollout.warnings)

    def _collect(self, block: Block, ask: _Ask | None) -> Rollout:
        if self._planner is None:
            return self._simulators.collect(block, ask)
        ask_planner = ask if ask and self._planner.is_local else self._own_planner
        faults: set[str] = set()

        def answers(request: SubtaskRequest) -> list[Answer]:
            answered = ask_planner(request)
            faults.update(f"warning: {one.fault} The last subtask holds." for one in answered if one.fault)
            return answered

        simulator, _ = self._simulators.open(block.task)
        rollout = self._simulators.collect(block, ask, self._planner.planning(simulator.embodiment, answers))
        return replace(rollout, warnings=rollout.warnings | faults)

    def _store_actions(self, block: Block, rollout: Rollout) -> None:
        simulator, _ = self._simulators.open(block.task)
        action_dim = width(simulator.embodiment.action)  # the policy's may have another rotation form
        actions = {
            str(trajectory.seed): np.array(trajectory.actions, np.float32).reshape(-1, action_dim)
            for trajectory in rollout.trajectories
        }
        with replacing(results.actions_file(self._out, block.block_key)) as scratch:
            scratch.write_bytes(save(actions))

    def _render(self, job: RenderVideos) -> None:
        """Replay the stored actions. Which episodes deserve a video is only known when all are over."""
        first = job.block[0]
        simulator, setup = self._simulators.open(first.task)
        stored = results.actions_file(self._out, first.block_key)
        if setup.backend != first.backend or not simulator.embodiment.cameras or not stored.exists():
            return
        actions = load(stored.read_bytes())
        variation = conditions(simulator, first.variation).scene
        scenes = self._simulators.start(simulator, [row.scene_seed for row in job.block], variation)
        actions_by_index = {
            index: actions[str(row.seed)] for index, row in enumerate(job.block) if row.seed in job.seeds
        }
        frames, stride = video.render(scenes, actions_by_index)
        fps = max(simulator.embodiment.fps / stride, _LOWEST_VIDEO_FPS)
        for index, pictures in frames.items():
            row = job.block[index]
            if row.first_success is not None:
                video.mark_success(pictures, stride, row.first_success)
            if row.plan:
                pictures = video.captioned(pictures, stride, [(0, row.instruction), *row.plan.subtasks])
            with replacing(results.video_file(self._out, row)) as scratch:
                encoding.encode(scratch, pictures, fps)


def _rows(block: Block, rollout: Rollout) -> list[Row]:
    episodes = zip(rollout.trajectories, rollout.scene_seeds, rollout.instructions, strict=True)
    return [
        Row(
            checkpoint=block.name,
            identity=block.identity,
            step=block.step,
            task=block.task,
            variation=block.variation,
            seed=trajectory.seed,
            scene_seed=scene_seed,
            instruction=instruction,
            backend=rollout.setup.backend,
            block=(block.seeds[0], len(block.seeds)),
            success=trajectory.first_success is not None,
            success_at_end=None if rollout.latches_success else trajectory.success_at_end,
            first_success=trajectory.first_success,
            steps=len(trajectory.actions),
            invalid_action=trajectory.invalid_action,
            plan=_planned(trajectory.plan),
        )
        for trajectory, scene_seed, instruction in episodes
    ]


def _planned(plan: Plan | None) -> Planned | None:
    return Planned(subtasks=tuple(plan.followed), answers=plan.tally) if plan else None
