"""This module holds a session at a robot: the episodes, and the operator's decisions between them."""

import time
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from functools import cached_property

import numpy as np

from embodia.checkpoints.policy_ref import PolicyRef
from embodia.datasets.convert.staging import Staged
from embodia.datasets.episode import BadEpisode
from embodia.embodiment import Observation
from embodia.errors import Unfinished
from embodia.platform.progress import say
from embodia.realtime import motion
from embodia.realtime.live_plan import BackgroundPlanner, LivePlan
from embodia.realtime.plan import Tally
from embodia.robots import RobotFault
from embodia.stages.drive.episode import Driven, EpisodeLoop
from embodia.stages.drive.keys import ENTER, FAILURE, HOME, SUCCESS, Keys, Stopped
from embodia.stages.drive.pairing import Pairing
from embodia.stages.drive.policy_thread import PolicyThread
from embodia.stages.drive.recorder import EpisodeRecorder, GrowingDataset
from embodia.stages.drive.rig import Rig
from embodia.stages.drive.settings import DriveSettings

_ROBOT_SECONDS = 60  # of an episode, by default
_SECONDS_TO_GO_HOME = 3
_SECONDS_OF_ATTENTION = 5  # after a longer wait, a robot that starts to move is a surprise
_SLOW_LOOP = 0.9  # of the control rate
_OUTCOMES = {True: "a success", False: "a failure", None: "not judged"}


class Session(ExitStack):
    """A session connects its robot when that is first needed, and from then on gives it a command every step.

    The methods that wait for the operator raise `Stopped` or `KeyboardInterrupt` if the operator stops. None
    of them names a policy, so trials can be blind.
    """

    def __init__(
        self,
        pairing: Pairing,
        settings: DriveSettings,
        task: str | None,
        dataset: GrowingDataset,
        keys: Keys,
        compile: bool | None,
        planner: BackgroundPlanner | None = None,
    ) -> None:
        super().__init__()
        self.policies: list[PolicyRef] = [policy.ref for policy in pairing.policies]
        self.is_simulated = pairing.robot.is_simulated
        self.has_operator = keys.has_terminal
        self.seed = settings.seed
        self.tallies: list[Tally] = []  # of the planner, in each episode of this session
        self._pairing = pairing
        self._task = task
        self._dataset = dataset
        self._keys = keys
        self._seconds = settings.seconds or (None if self.is_simulated else _ROBOT_SECONDS)
        self._policy_thread = self.enter_context(closing(PolicyThread(pairing, settings, compile)))
        self._planner = self.enter_context(closing(planner)) if planner else None
        self._home = np.empty(0)  # the pose in which the robot was found
        self._is_at_home = True
        self._has_been_slow = False  # some policy took so long to load that the operator was asked again

    @property
    def recorded(self) -> list[Staged]:
        """The episodes that the data set holds, those of earlier sessions too."""
        return self._dataset.episodes

    def wait_for_scene(self, text: str) -> None:
        """Let the operator set the scene. Without one, a real robot returns to its starting pose."""
        rig = self._rig
        if self.is_simulated or not self.has_operator:
            say(text)
            self._go_home()
            return
        question = f"{text} Set the scene. Enter starts, h returns the robot to its starting pose, q quits."
        while self.ask(question, (ENTER, HOME)) == HOME:
            self._go_home()
        rig.keys.raise_if_stopped()

    def ask(self, text: str, keys: Collection[str]) -> str:
        """Show a question, and keep the robot still until the operator presses one of `keys`."""
        rig = self._rig
        rig.keys.discard()
        rig.keys.raise_if_stopped()
        say(text)
        while True:
            rig.idle()
            rig.keys.raise_if_stopped()
            key = rig.keys.pressed()
            if key and key in keys:
                return key

    def drive(self, policy: int, seed: int, blind: bool = False) -> Driven:
        """Let a policy drive one episode. `seed` fixes its noise, and the scene of a simulator.

        With `blind`, the operator is asked to start in every trial or in none, wherever loading is slow.
        """
        rig = self._rig
        instruction = rig.robot.start(seed)
        task = self._task or instruction
        assert task
        observation = rig.begin() if self.is_simulated else rig.observe()
        rig.stand_by()
        asked_at = time.monotonic()
        new_controller = rig.wait_for(self._policy_thread.prepare(policy, task, seed, observation))
        was_slow = time.monotonic() - asked_at > _SECONDS_OF_ATTENTION
        swaps_unseen = blind and self._has_been_slow
        self._has_been_slow |= was_slow
        if (was_slow or swaps_unseen) and self.has_operator and not self.is_simulated:
            self.ask("The policy is ready. Enter starts.", (ENTER,))
        rig.keys.discard()
        rig.keys.raise_if_stopped()
        if self.has_operator:
            take_over = " Tab takes over," if self._pairing.teleoperator else ""
            say(f"Driving. Space pauses,{take_over} s ends it as a success, f as a failure, and q stops.")
        recorder = self.enter_context(closing(EpisodeRecorder(self._pairing.card.embodiment)))
        driven = Driven(policy, task, recorder, LivePlan(task, self._planner) if self._planner else None)
        self._is_at_home = False
        EpisodeLoop(rig, new_controller, self._pairing.teleoperator, driven).run(self._seconds)
        return driven

    def judge(self, driven: Driven) -> Driven:
        """Ask the operator how an episode went whose time ran out. A stop leaves it unjudged."""
        if driven.ended == "time" and driven.success is None and self.has_operator:
            with suppress(Stopped, KeyboardInterrupt, RobotFault):  # `keep` raises them again
                key = self.ask("The time is up. Was it a success (s) or a failure (f)?", (SUCCESS, FAILURE))
                driven.success = key == SUCCESS
        return driven

    def keep(self, driven: Driven, episode_id: str | None = None, blind: bool = False) -> None:
        """Add an episode to the data set. Then raise the stop or the fault that ended it, if one did.

        With `blind`, nothing is said of the policy's speed or actions, by which the operator could know it.
        """

        def store() -> None:
            episode = driven.recorder.finish(driven.task, driven.success, episode_id, driven.subtasks)
            self._dataset.add(episode, source=self.policies[driven.policy].name)

        if driven.live_plan:
            self.tallies.append(driven.live_plan.plan.tally)
        with closing(driven.recorder):
            if driven.frames:
                try:
                    self._rig.finish(store)
                except BadEpisode as error:
                    raise Unfinished(f"The episode could not be recorded: {error}") from error
                with suppress(OSError):  # the terminal may have closed
                    say(self._describe(driven, blind))
        if driven.fault:
            raise Unfinished(f"{driven.fault} The drive has stopped. Repeat the command to go on.")
        self._keys.raise_if_stopped()

    @cached_property
    def _rig(self) -> Rig:
        if self.is_simulated:
            say("Starting the simulator.")
            rig = self._connect()
            say("Loading the policy.")  # after ManiSkill, which otherwise makes Triton report leaks at exit
            rig.wait_for(self._policy_thread.load(0))
            if self._planner:
                say("Loading the planner.")
                rig.wait_for(self._planner.start())
            return rig
        say("Loading the policy.")  # first, so that bad weights leave the robot alone
        loading_since = time.monotonic()
        self._policy_thread.load(0).result()
        self._has_been_slow = time.monotonic() - loading_since > _SECONDS_OF_ATTENTION
        if self._planner:
            say("Loading the planner.")
            self._planner.start().result()
        say("Connecting the robot.")
        rig = self._connect()
        observation = rig.begin()
        self._home = rig.command
        if motion.known(self._home) is None:
            say(f"warning: {motion.NO_GENTLE_START}")
        self._dataset.check_pictures(observation.pictures)
        say("Warming the policy up.")
        assert self._task
        rig.wait_for(self._policy_thread.prepare(0, self._task, self.seed, observation))
        return rig

    def _connect(self) -> Rig:
        pairing = self._pairing
        self.enter_context(closing(pairing.robot)).connect()
        if pairing.teleoperator:
            self.enter_context(closing(pairing.teleoperator)).connect()
        self.enter_context(self._keys.listening())  # not before, as a calibration reads whole lines
        return Rig(pairing.robot, pairing.card.fps, self._keys, self._watch)

    def _watch(self, observation: Observation) -> None:
        for warning in self._pairing.watcher.check(observation):
            say(f"warning: {warning}")

    def _go_home(self) -> None:
        rig = self._rig
        if self.is_simulated or self._is_at_home:
            return
        if motion.known(self._home) is None:
            say("The robot does not report its pose, so it stays where it is.")
            return
        self._is_at_home = rig.move_to(lambda: self._home, _SECONDS_TO_GO_HOME)

    def _describe(self, driven: Driven, blind: bool) -> str:
        fps = self._rig.fps
        outcome = _OUTCOMES[driven.success]
        sentences = [f"Recorded episode {len(self.recorded) - 1}: {driven.frames / fps:.1f} s, {outcome}."]
        if driven.interventions:
            sentences.append(f"You drove for {driven.interventions / fps:.1f} s.")
        if driven.live_plan and driven.live_plan.plan.tally.has_lapses:
            sentences.append(driven.live_plan.plan.tally.in_words)
        if blind:
            return " ".join(sentences)
        if driven.waits:
            sentences.append(f"The robot waited {driven.waits / fps:.1f} s for late answers.")
        if driven.limited:
            sentences.append(f"The limits changed {driven.limited / driven.frames:.0%} of the actions.")
        if driven.frames / fps < _SLOW_LOOP * driven.seconds:
            sentences.append(f"The loop ran at {driven.frames / driven.seconds:.0f} Hz, and not {fps:g}.")
        return " ".join(sentences)
