"""This module defines what Embodia asks of a simulator.

A simulator is a class that implements `Simulator`, registered in the entry-point group `embodia.simulators`.
Users name its tasks as SIMULATOR:TASK. It runs episodes in blocks: a block is a few episodes of one task and
variation that step together. To support `embodia record`, the same class also implements `Demonstrator`,
`Replayer` or `Drivable`. To give `embodia augment` its masks, it implements `Segmenter`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from embodia.datasets.copies import CopyOf
from embodia.datasets.origin import Origin
from embodia.datasets.subtasks import Subtasks
from embodia.embodiment import Embodiment, Observation
from embodia.errors import InputError
from embodia.platform import plugins
from embodia.schema import Schema


class Setup(Schema):
    """A setup says what runs the episodes. Results of different back ends or block sizes are never mixed."""

    backend: str  # what computes the physics, such as "cpu" or "gpu"
    block_size: int  # the most episodes that step together
    driver: str  # the renderer's device and driver
    versions: dict[str, str]  # by package


@dataclass(frozen=True)
class Status:
    """A status is the outcome of one step of one episode."""

    success: bool  # the task is solved after this step
    over: bool  # the episode is out of steps, or the simulator will take no more actions
    reward: float | None = None  # None if the simulator has no rewards
    truncated: bool = False  # it is over only because its time ran out, which value learning must know


class Scenes(Protocol):
    """These scenes are the running episodes of one block, which step together until each is over.

    `episodes` always lists some of them by their position in the block, and results follow that order.
    """

    @property
    def instructions(self) -> Sequence[str]:
        """The text that tells the policy what to do, for each episode of the block."""

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        """Return what the robot senses now in each of `episodes`.

        An observation has an RGB uint8 picture, [height, width, 3], for each of the embodiment's cameras, and
        the state, float32 [state_dim]. Render here and not in `step`, because many steps are never observed.

        An episode may be observed once more right after the step that ended it, and must then show the state
        that this step reached, so never reset it automatically. Videos end with that observation, and
        `rollout.collect(..., keep_observations=True)` keeps it for each episode that was truncated.
        """

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        """Take one action in each of `episodes`, and return their statuses.

        `actions` is float32 [len(episodes), action_dim], in the embodiment's units. The episodes that are not
        listed have ended or are not wanted, so a simulator that steps all at once may give them any action.

        Set `truncated`, along with `over`, if the episode would have gone on but for its time limit. An
        episode that the task itself ends, as when an object falls, is `over` and not `truncated`.
        """


@runtime_checkable
class TellsSubtasks(Protocol):
    """Scenes of a task with several steps may add this, which `eval --planner simulator` then follows."""

    def subtasks(self, episodes: Sequence[int]) -> list[str]:
        """Return the true subtask to do now in each of `episodes`. Once one is solved, give its last.

        This must change nothing in the scenes. The simulator lists every such text in its `subtasks`.
        """


class Simulator(Protocol):
    """A simulator runs seeded episodes of one task, and declares the embodiment that acts in them.

    Raise `InputError` for what the user must mend. After any other error, or a hang, the simulator's process
    is replaced and the block runs again.

    These attributes are optional:

    - `instructions` lists every text that the task can give, so that a policy can encode them ahead.
    - `subtasks` lists the texts of the task's steps, if its scenes implement `TellsSubtasks`.
    - `as_recorded` holds the options under which a seed gives the same scene as it did in `record`.
    - `with_rewards` holds the options under which steps give rewards, if they give none by default.
    - `setup_depends_on_task` is true if its tasks may differ in back end or block size.
    - `options_to_fit(wanted)` guesses the options, as JSON values, under which it has a policy's embodiment.
      A refusal tries them, and names those that help.
    - `Options`, on the class, is the `Schema` of the options. A suite is checked against it as it is loaded.
    - `recorded_task` is the SIMULATOR:TASK that recordings name, if a task has several names.
    - An option `recorded_scenes` gets, for a replay, each `Recording.scene` by the text of its `Origin`.
    - `check_installation()`, on the class, starts one task for `embodia doctor` and returns a sentence. It
      raises `Absent` if the simulator is not installed.
    """

    embodiment: Embodiment  # where there is no fixed control rate, `fps` is that of its recordings
    variations: Sequence[str]  # the names of its changes to the scene; the first changes nothing
    latches_success: bool  # an episode ends at its first success, so success at the last step is unknown

    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        """Check the task and the options, which are a suite's `simulator` section.

        Raise `InputError` for an unknown task. Be quick and start nothing, as this also runs just to check.
        """

    def setup(self) -> Setup:
        """Describe what will run the episodes. A worker calls this, so it may start the simulator."""

    def scene_seeds(self, seeds: Sequence[int], variation: str) -> list[int]:
        """Return the seed of the scene that stands for each of a suite's seeds.

        Return `seeds` unchanged unless some scenes must be skipped. A seed's scene must not depend on which
        other seeds are asked for, and no two seeds may share one.
        """

    def start(self, scene_seeds: Sequence[int], variation: str) -> Scenes:
        """End the previous block, and start one with an episode for each of at most `block_size` seeds.

        The episodes must depend only on these arguments and on the actions, and not on earlier blocks.
        """

    def close(self) -> None:
        """End the simulator's child processes. They must also end by themselves if this process is killed."""


class Demonstrator(Protocol):
    """A demonstrator is a simulator that also has scripted experts, for `embodia record`."""

    def check_expert(self) -> None:
        """Raise `InputError` if this task has no expert."""

    def record(self, seeds: Sequence[int], folder: Path, name: str) -> int:
        """Run the expert in the scene of each seed, write the successful episodes, and return their number.

        `folder` is empty and local, and every path written in it must begin with `name`. The files have the
        simulator's own format, whose reader must give each episode an `Origin` as its id.
        """


@dataclass(frozen=True)
class Take:
    """A take is a demonstration to replay, in the scene and under the variation that `origin` names."""

    origin: Origin  # the scene and the variation in which to replay
    actions: np.ndarray  # [steps, action_dim], in the units of the simulator's embodiment
    # The first row of each stream of the recording, by name, which may fix the scene better than a seed does.
    # A demonstration from an ingested data set has none.
    first_rows: Mapping[str, np.ndarray]
    subtasks: Subtasks = ()  # each starts at one of the actions. The replay's file should keep them
    # A replay's file should keep this too, for its reader's `Recording.copy_of`.
    copy_of: CopyOf | None = None


class Replayer(Protocol):
    """A replayer is a simulator that can record given actions under its variations, for `record --from`."""

    def options_for(self, recorded: Embodiment) -> Mapping[str, Any]:
        """Return the options, if it needs any, under which the simulator takes this embodiment's actions."""

    def replay(self, takes: Sequence[Take], folder: Path, name: str) -> int:
        """Replay each take, write those that end in success, and return their number.

        `folder` and `name` follow the rules of `Demonstrator.record`.
        """


@dataclass(frozen=True)
class Segmented:
    """A segmented picture comes with the mask of what matters in it."""

    picture: np.ndarray  # RGB uint8 [height, width, 3]
    foreground: np.ndarray  # bool [height, width]: true on robots and objects, and false on the scenery


class Segmenter(Protocol):
    """A segmenter is a simulator that gives masks for a recorded episode, for `augment --mode background`.

    It is built with the options of `as_recorded` and of `Replayer.options_for`, if it has those.
    """

    def segment(self, take: Take, extras: Mapping[str, np.ndarray]) -> Iterator[Mapping[str, Segmented]]:
        """Play a take in its scene, and yield what each camera shows before each of the actions.

        `extras` holds the recording's other streams, each [steps, width], with a dot for each slash in its
        name, and NaN where a row is unknown. States among them repeat the episode better than actions do.
        The caller compares the pictures with the recorded ones, and stops reading if they differ.
        """


class Arm(Protocol):
    """An arm is the robot in one episode that a person drives."""

    instruction: str  # the task, as it is shown to the person
    step_limit: int  # that of an evaluation; a person may take longer

    def step(self, move: np.ndarray, grip: bool) -> bool:
        """Move the hand for one step, with the gripper closed if `grip`. Return whether the task is solved.

        `move` is [3]: to the right, nearer and up, as seen in the first of `views`, each from -1 to 1.
        """

    def views(self) -> Mapping[str, np.ndarray]:
        """Return the pictures that the person steers by, RGB uint8 [height, width, 3], by title."""

    def cameras(self) -> Mapping[str, np.ndarray]:
        """Return the latest pictures that are recorded, RGB uint8 [height, width, 3], by camera."""

    def save(self) -> None:
        """Keep the episode as it has been driven so far."""


class Drivable(Protocol):
    """A drivable simulator lets a person control its arm, for `record --keyboard`."""

    def drive(self, seed: int, folder: Path, name: str) -> AbstractContextManager[Arm]:
        """Start one episode in the scene of `seed`, and give its arm until the context ends.

        `folder` and `name` follow the rules of `Demonstrator.record`. Unless the episode is saved, `folder`
        must be left empty.
        """


def create(address: str, options: Mapping[str, Any] | None = None) -> Simulator:
    """Load the simulator that an address of the form SIMULATOR:TASK names, and build it for that task."""
    name, colon, task = address.partition(":")
    if not colon:
        raise InputError(f"'{address}' is not of the form SIMULATOR:TASK. An example: maniskill:PushCube-v1")
    return plugins.load("simulators", name)(task, options or {})
