"""This module holds the drive stage, in which policies move a robot, and each episode is recorded."""

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from embodia.checkpoints import planner_ref
from embodia.checkpoints.planner_ref import PlannerRef
from embodia.checkpoints.resolve import resolve
from embodia.errors import InputError
from embodia.eval.verdict import PlannerRecord
from embodia.platform.storage.output import claim
from embodia.policies import inference, planning_settings
from embodia.realtime.live_plan import BackgroundPlanner
from embodia.realtime.plan import Tally
from embodia.stages.drive import trials
from embodia.stages.drive.keys import Keys, Stopped, terminal
from embodia.stages.drive.pairing import Pairing, pair
from embodia.stages.drive.recorder import GrowingDataset
from embodia.stages.drive.session import Session
from embodia.stages.drive.settings import DriveSettings, load_settings
from embodia.stages.protocol import StageResult


@dataclass
class Drive:
    """This stage drives a robot with policies, or runs' last checkpoints. Its output is a data set.

    `overrides` holds keys of `DriveSettings`, and `policy.KEY` ones.
    """

    policies: Sequence[str | Path]
    robot: str
    task: str | None = None
    episodes: int | None = None
    trials: int | None = None
    teleop: str | None = None
    embodiment: str | None = None
    card: str | None = None
    compile: bool | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    stop: threading.Event = field(default_factory=threading.Event)
    planner: str | Path | None = None

    def inputs(self) -> dict[str, Any]:
        """A repeat may ask for more episodes or trials, and find the robot at another port."""
        inputs = {
            "policies": [policy.ref.identity for policy in self._pairing.policies],
            "embodiment": self.embodiment,
            "robot": self._settings.robot_type,
            "simulator": self._settings.simulator,
            "task": self._instruction,
            "seed": self._settings.seed,
            "blind trials": bool(self.trials),
            "planner": self._planner.identity if self._planner else None,
        }
        # One verdict covers all trials, so the planner's keys must not change between them.
        record = self._planner_record
        return inputs | record.inputs if record and self.trials else inputs

    def check(self) -> None:
        if not self.policies:
            raise InputError("Name a checkpoint, a run or a policy server.")
        if self.episodes and self.trials:
            raise InputError("Give either --episodes or --trials, and not both.")
        if self.task is not None and not self.task.strip():
            raise InputError("--task is empty. Give the instruction in words.")
        if not self._settings.is_simulated:
            if self._instruction is None:
                raise InputError('The policy needs an instruction, as in --task "Put the cube in the box".')
            if (self.trials or self._settings.teleop) and terminal() is None:
                flag = "--trials" if self.trials else "--teleop"
                raise InputError(f"{flag} needs an operator's keys, so run this in a terminal, or by ssh -t.")
        policies = [policy.ref for policy in self._pairing.policies]
        if self.trials:
            trials.refuse_repeated(policies)
        if self.planner is None:
            planning_settings.refuse_without_planner(self.overrides)
        else:
            planner_ref.refuse_second_planner(policies)
            self._background_planner()

    def run(self, out: str | Path) -> StageResult:
        self.check()
        with claim(out, "drive", self.inputs()) as out:
            dataset = GrowingDataset(out, self._pairing.card)
            episodes_before = len(dataset.episodes)
            keys = Keys(self.stop)
            task = self._instruction
            session = Session(
                self._pairing, self._settings, task, dataset, keys, self.compile, self._background_planner()
            )
            with session, suppress(Stopped):
                if self.trials:
                    trials.run(session, out, self.trials)
                else:
                    self._take_turns(session)
            record = self._planner_record
            summary: dict[str, Any] = {}
            if self.trials:
                summary = trials.conclude(out, dataset.episodes, session.policies, self.trials, record)
        if record:  # the data set keeps no counts, so these are of this command's episodes
            counted = record.model_copy(update={"answers": Tally.total(session.tallies)})
            summary["planner"] = counted.model_dump(mode="json")
        summary |= {
            "out": out,
            "episodes": len(dataset.episodes),
            "frames": sum(episode.length for episode in dataset.episodes),
            "successes": sum(bool(episode.success) for episode in dataset.episodes),
        }
        return StageResult(out, len(dataset.episodes) == episodes_before, summary)

    def _take_turns(self, session: Session) -> None:
        """Drive episode after episode, each with the next policy, until there are enough."""
        policies = session.policies
        is_open_ended = session.has_operator and not session.is_simulated
        wanted = self.episodes or (math.inf if is_open_ended else len(policies))
        while len(session.recorded) < wanted:
            number = len(session.recorded)
            round_number, policy = divmod(number, len(policies))
            session.wait_for_scene(f"Episode {number}, with {policies[policy].name}.")
            session.keep(session.judge(session.drive(policy, session.seed + round_number)))

    def _background_planner(self) -> BackgroundPlanner | None:
        """Fit the planner to the recorded cameras, or refuse it. Nothing is loaded yet."""
        ref = self._planner
        if ref is None:
            return None
        chosen = self._settings.planner
        questioner = ref.questioner(self._pairing.card.embodiment.cameras, chosen)
        return BackgroundPlanner(ref.load, ref.is_served, questioner, chosen)

    @cached_property
    def _planner(self) -> PlannerRef | None:
        return (
            None if self.planner is None else planner_ref.resolve(str(self.planner), self._settings.planner)
        )

    @property
    def _planner_record(self) -> PlannerRecord | None:
        ref = self._planner
        return PlannerRecord.of(ref.name, ref.identity, self._settings.planner, ref.record) if ref else None

    @property
    def _instruction(self) -> str | None:
        """The task of every episode, or None if the simulator gives each its own."""
        return self.task or (None if self._settings.is_simulated else self._pairing.trained_task)

    @cached_property
    def _settings(self) -> DriveSettings:
        return load_settings(self.robot, self.teleop, inference.split_overrides(self.overrides)[1])

    @cached_property
    def _pairing(self) -> Pairing:
        overrides = inference.split_overrides(self.overrides)[0]
        policies = [
            resolve(str(name), card=self.card, embodiment=self.embodiment, overrides=overrides)[-1]
            for name in self.policies
        ]
        return pair(policies, self._settings, self.card)
