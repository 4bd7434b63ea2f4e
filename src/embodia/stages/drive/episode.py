"""This module runs one episode, in which a policy drives, and the operator may pause it or take over."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from embodia.datasets.subtasks import Subtask
from embodia.embodiment import Observation
from embodia.platform.progress import say
from embodia.realtime import motion
from embodia.realtime.live_plan import LivePlan
from embodia.robots import RobotFault
from embodia.robots.lerobot_robot import Teleoperator
from embodia.stages.drive.keys import FAILURE, PAUSE, STOP, SUCCESS, TAKE_OVER
from embodia.stages.drive.policy_thread import NewController
from embodia.stages.drive.recorder import EpisodeRecorder
from embodia.stages.drive.rig import Rig

type Ending = Literal["success", "failure", "time", "stopped", "fault"]

_ENDINGS: dict[str | None, Ending] = {SUCCESS: "success", FAILURE: "failure", STOP: "stopped"}
_ANNOUNCEMENTS = {
    "policy": "The policy drives.",
    "operator": "You drive. Space gives the robot back to the policy, and Tab pauses.",
    "nobody": "Paused. Space lets the policy go on.",
}
# The robot glides to the teleoperator's pose. One that has motors has come to the robot already.
_SECONDS_TO_MEET = 2.0
_SECONDS_TO_MEET_ALIGNED = 0.3


@dataclass
class Driven:
    """This is an episode as it was driven, and before it is kept."""

    policy: int  # its index in the session
    task: str
    recorder: EpisodeRecorder
    live_plan: LivePlan | None = None  # if a planner names its subtasks
    ended: Ending = "time"
    success: bool | None = None  # None until the simulator or the operator has judged
    fault: str | None = None
    interventions: int = 0  # frames in which the operator drove
    waits: int = 0  # frames in which the robot held still for a late policy
    limited: int = 0  # frames in which the safety limits changed the policy's action
    seconds: float = 0  # that the frames really took

    @property
    def frames(self) -> int:
        """The number of steps that were recorded."""
        return len(self.recorder)

    @property
    def subtasks(self) -> tuple[Subtask, ...]:
        """The planner's subtasks that were acted on, as labels of the recorded frames."""
        followed = self.live_plan.plan.followed if self.live_plan else ()
        return tuple(
            Subtask(start=start, text=text, by="model") for start, text in followed if start < self.frames
        )


class EpisodeLoop:
    """This loop sends the robot one command at each step: the policy's, the operator's, or one to hold still.

    `new_controller` starts the policy afresh, as its plan is out of date after a pause.
    """

    def __init__(
        self,
        rig: Rig,
        new_controller: NewController,
        teleoperator: Teleoperator | None,
        driven: Driven,
    ) -> None:
        self._rig = rig
        self._new_controller = new_controller
        self._controller = new_controller(self._instruction)
        self._teleoperator = teleoperator
        self._driven = driven
        self._in_control: Literal["policy", "operator", "nobody"] = "policy"
        self._announced: str | None = None  # the latest word on the planner

    def run(self, seconds: float | None) -> None:
        """Drive until the episode ends, and leave the robot holding still, whatever ended it."""
        driven = self._driven
        try:
            driven.ended = self._steps(seconds)
        except RobotFault as fault:
            driven.ended = "fault"
            driven.fault = str(fault)
        finally:
            if driven.live_plan:
                driven.live_plan.close()
            with suppress(RobotFault):
                self._rig.stand_by()
        if driven.ended in ("success", "failure"):
            driven.success = driven.ended == "success"
        elif driven.ended == "time":
            driven.success = self._rig.robot.success

    def _steps(self, seconds: float | None) -> Ending:
        rig = self._rig
        driven = self._driven
        while True:
            started = time.monotonic()
            frames_before = driven.frames
            observation = rig.observe()
            key = rig.keys.pressed()
            if key in _ENDINGS:
                return _ENDINGS[key]
            if key in (PAUSE, TAKE_OVER):
                rig.stand_by()
                self._change_control(key)
                continue
            self._command(observation)
            if driven.frames > frames_before:
                driven.seconds += time.monotonic() - started

            driven.fault = self._controller.fault or driven.recorder.fault
            if driven.fault:
                return "fault"
            if rig.robot.is_over:
                return "success" if rig.robot.success else "time"
            if seconds and driven.frames >= seconds * rig.fps and self._in_control == "policy":
                return "time"

    def _command(self, observation: Observation) -> None:
        """Send this step's command, and record it unless the episode is paused or has yet to begin."""
        rig = self._rig
        driven = self._driven
        if self._in_control != "nobody" and driven.live_plan:
            self._plan(driven.live_plan, observation)
        if self._in_control == "nobody":
            rig.stand_by()
        elif self._in_control == "operator":
            assert self._teleoperator
            self._instruction()  # a correction is labelled with its subtask too
            driven.recorder.add(observation, rig.send(self._teleoperator.action()), intervention=True)
            driven.interventions += 1
        elif driven.live_plan and not driven.live_plan.has_begun:
            rig.stand_by()
        else:
            self._follow_policy(observation)

    def _plan(self, live_plan: LivePlan, observation: Observation) -> None:
        """Let the planner see this step, and tell the operator when it changes its mind."""
        live_plan.update(observation)
        plan = live_plan.plan
        news = None
        if plan.is_done:
            news = "The planner takes the task for done. The last subtask holds until the episode ends."
        elif plan.so_far:
            news = f"Subtask: {plan.instruction}"
        elif live_plan.has_begun:
            news = "The planner has named no subtask yet, so the policy has the whole task."
        if news and news != self._announced:
            say(news)
            self._announced = news

    def _instruction(self) -> str:
        """Return the text that is acted on from this frame on."""
        driven = self._driven
        return driven.live_plan.plan.follow(driven.frames) if driven.live_plan else driven.task

    def _follow_policy(self, observation: Observation) -> None:
        rig = self._rig
        driven = self._driven
        action = self._controller.act(observation, rig.command)
        if action is not None:
            driven.recorder.add(observation, rig.send(action), intervention=False)
            driven.limited += self._controller.was_limited
        elif self._controller.has_begun and not self._controller.fault:
            pose = rig.hold()
            if pose is not None:
                driven.recorder.add(observation, pose, intervention=False)
                driven.waits += 1
        else:
            rig.stand_by()

    def _change_control(self, key: str) -> None:
        """Act on a key that pauses, resumes or takes over. The keys are those of lerobot-rollout."""
        if key == TAKE_OVER and self._teleoperator and self._in_control != "operator":
            self._hand_over(self._teleoperator)
        elif key == PAUSE and self._in_control != "policy":
            self._controller = self._new_controller(self._instruction)
            self._in_control = "policy"
        else:
            self._in_control = "nobody"
        say(_ANNOUNCEMENTS[self._in_control])

    def _hand_over(self, teleoperator: Teleoperator) -> None:
        """Bring the teleoperator and the robot to one pose, so that the robot does not jump."""
        rig = self._rig
        self._in_control = "nobody"
        is_aligned = teleoperator.has_motors and motion.known(rig.command) is not None
        if is_aligned:
            say("The leader arm comes to the robot's pose, and then goes limp. Take hold of it.")
            rig.finish(partial(teleoperator.move_to, rig.command))
        teleoperator.release()
        if rig.move_to(teleoperator.action, _SECONDS_TO_MEET_ALIGNED if is_aligned else _SECONDS_TO_MEET):
            self._in_control = "operator"
