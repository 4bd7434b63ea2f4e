"""This module implements the simulator protocols for Isaac Lab."""

import json
import shlex
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar

import h5py
import numpy as np
from pydantic import PositiveInt, field_validator

from embodia.datasets.card import Card, load_card
from embodia.datasets.episode import STATE
from embodia.datasets.origin import Origin
from embodia.datasets.readers import robomimic
from embodia.datasets.readers.maniskill import NOMINAL
from embodia.embodiment import Embodiment, Observation, width
from embodia.errors import InputError, suggestion, unknown_name
from embodia.schema import Schema
from embodia.simulators import Scenes, Setup, Status
from embodia.simulators.external import ExternalProcess
from embodia.simulators.isaaclab import cards, installation
from embodia.simulators.isaaclab.installation import TaskName

_BRIDGE_FILE = Path(__file__).parent / "bridge/__init__.py"
_TIMEOUT = 1800  # seconds for one reply; the first start downloads assets, and compiles kernels and shaders
_BLOCK_SIZE = 10


class Options(Schema):
    """These options are the `simulator` section of a suite."""

    card: str | None = None
    """The file of a card that says what the task's numbers mean. With None, the card is derived from the
    task's action and observation terms."""
    instruction: str | None = None
    """The text that the policy is given, which should be the one that it was trained on. None means the
    `instruction` in the task's registration, or else its id."""
    success: str = "success"
    """The termination term that means that the task is solved. For a task that is solved by surviving, give
    `time_out`."""
    steps: PositiveInt | None = None
    """The most steps of an episode. None keeps the task's limit."""
    block: PositiveInt | None = None
    """How many scenes step together. None means 10, or 1 for a task that draws random numbers outside its
    resets."""
    overrides: str = ""
    """Words for Isaac Lab's own command line, in one text, such as
    `physics=newton_mjwarp env.scene.camera.width=128`."""

    @field_validator("overrides")
    @classmethod
    def _are_assignments(cls, overrides: str) -> str:
        # Hydra would take any other word for a flag of its own, and end the process.
        if not all("=" in word for word in shlex.split(overrides)):
            raise ValueError("give KEY=VALUE words, such as physics=newton_mjwarp")
        return overrides


class IsaacLab:
    """This simulator steps a batch of scenes of a manager-based task. It is also a `Demonstrator`."""

    Options: ClassVar = Options
    variations = (NOMINAL,)
    latches_success = True  # in Isaac Lab, a success is a termination
    setup_depends_on_task = True

    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        self._options = Options.model_validate(dict(options))
        self._address = f"isaaclab:{task}"
        self._name = TaskName.parse(task)
        self._given_card = load_card(self._options.card) if self._options.card else None
        self._installation = installation.find()
        self._process: ExternalProcess | None = None
        self._built: cards.Description | None = None

    @classmethod
    def check_installation(cls) -> str:
        """Load Isaac Lab and its tasks. None is built, because each of them downloads its robot."""
        with closing(ExternalProcess(installation.find(), _BRIDGE_FILE, timeout=_TIMEOUT)) as bridge:
            found = bridge.call("register", module=None, folder="")
        versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
        return f"Isaac Lab loads {len(found['tasks'])} tasks, with {versions}, on {found['device']}."

    def _bridge(self) -> ExternalProcess:
        """Return the process that runs the bridge, which starts on first use."""
        if self._process is None:
            self._process = ExternalProcess(self._installation, _BRIDGE_FILE, timeout=_TIMEOUT)
        return self._process

    def _register(self) -> dict[str, Any]:
        """Have the bridge import the task, and return what its registration says."""
        name = self._name
        found = self._bridge().call("register", module=name.module, folder=str(name.folder))
        if name.id not in found["tasks"]:
            raise unknown_name("Isaac Lab task", name.id, found["own_tasks"] or found["tasks"])
        return found["tasks"][name.id] | {"device": found["device"], "versions": found["versions"]}

    def _build(self) -> cards.Description:
        """Build the task's scenes unless the bridge has them, and return their description."""
        if self._built is None:
            registration = self._register()
            terms = self._bridge().call(
                "build",
                task=self._name.id,
                overrides=shlex.split(self._options.overrides),
                steps=self._options.steps,
                block=self._options.block,
                usual_block=_BLOCK_SIZE,
            )
            self._built = cards.Description.model_validate(registration | terms)
        return self._built

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process = None
        self._built = None

    @cached_property
    def description(self) -> cards.Description:
        """The task's terms, which outlast `close`. Only a built task knows them, so this starts Isaac Lab."""
        return self._build()

    @cached_property
    def _card(self) -> Card:
        terms = self.description.terminations
        if self._options.success not in terms:
            raise InputError(
                f"{self._name.id} has no termination term '{self._options.success}'. Name the one that means "
                f"success, with --set simulator.success=TERM. {suggestion(self._options.success, terms)}"
            )
        if self._given_card:
            return cards.fit(self._given_card, self.description, str(self._options.card))
        return cards.derive(self.description)

    @property
    def embodiment(self) -> Embodiment:
        """The robot and its cameras, as the card describes them."""
        return self._card.embodiment

    @property
    def instructions(self) -> list[str]:
        """The one instruction: the option's, or else the one in the task's registration, or else its id."""
        return [self._options.instruction or self.description.instruction or self._name.id]

    def setup(self) -> Setup:
        # The first step and picture compile kernels. Within an episode, that could be taken for a hang.
        scenes = self.start([0], NOMINAL)
        scenes.step([0], np.zeros((1, self.description.action_dim), np.float32))
        scenes.observe([0])
        return Setup(
            backend=self.description.backend,
            block_size=self.description.scenes,
            driver=self.description.device,
            versions=self.description.versions,
        )

    def scene_seeds(self, seeds: Sequence[int], variation: str) -> list[int]:
        return list(seeds)

    def start(self, scene_seeds: Sequence[int], variation: str) -> Scenes:
        self._build()
        bridge = self._bridge()
        bridge.call("start", seeds=list(scene_seeds))
        return _IsaacLabScenes(
            self.instructions * len(scene_seeds), bridge, self._card, self._options.success
        )

    def check_expert(self) -> None:
        if not self._register()["has_expert"]:
            raise InputError(
                f"{self._name.id} has no scripted expert. Register it with the keyword `expert`, "
                "or record it with Isaac Lab's own tools, and ingest their files."
            )

    def record(self, seeds: Sequence[int], folder: Path, name: str) -> int:
        kept = 0
        for block in batched(seeds, self.description.scenes):
            kept += self._record_block(block, folder / f"{name}_{block[0]}.hdf5")
        return kept

    def _record_block(self, seeds: Sequence[int], file: Path) -> int:
        """Run the expert in all scenes at once, write its successes to `file`, and return their number."""
        self._build()
        bridge = self._bridge()
        bridge.call("start_recording", seeds=list(seeds), file=str(file.absolute()))
        running = list(range(len(seeds)))
        kept = 0
        while running:
            statuses = _statuses(bridge.call("step_expert", episodes=running), self._options.success)
            for episode, status in zip(running, statuses, strict=True):
                if status.success:
                    bridge.call("keep", episode=episode, seed=seeds[episode])
                    kept += 1
            running = [episode for episode, status in zip(running, statuses, strict=True) if not status.over]
        bridge.call("end_recording")
        if kept:
            self._annotate(file)
        else:
            file.unlink()
        return kept

    def _annotate(self, file: Path) -> None:
        """Add what Isaac Lab's recorder leaves out: the card, the instruction, and each episode's origin."""
        with h5py.File(file, "r+") as opened:
            opened["data"].attrs[robomimic.CARD] = self._card.model_dump_json(exclude_defaults=True)
            for demo in opened["data"].values():
                demo.attrs[robomimic.ORIGIN] = str(Origin(self._address, NOMINAL, int(demo.attrs["seed"])))
                demo.attrs["ep_meta"] = json.dumps({"lang": self.instructions[0]})


@dataclass(frozen=True)
class _IsaacLabScenes:
    """These scenes are a block of episodes, which run in the bridge's first scenes."""

    instructions: Sequence[str]
    bridge: ExternalProcess
    card: Card
    success: str  # the termination term

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        cameras = self.card.cameras
        reply = self.bridge.call("observe", episodes=list(episodes), cameras=[one.source for one in cameras])
        no_actions = np.zeros((len(episodes), width(self.card.action)))
        columns = self.card.columns(reply["numbers"] | {cards.ACTIONS: no_actions})
        states = columns.get(STATE, np.empty((len(episodes), 0), np.float32))
        return [
            Observation({camera.name: reply["pictures"][camera.source][row] for camera in cameras}, state)
            for row, state in enumerate(states)
        ]

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        return _statuses(self.bridge.call("step", episodes=list(episodes), actions=actions), self.success)


def _statuses(reply: Mapping[str, Any], success: str) -> list[Status]:
    """Interpret the bridge's answer to a step, given the termination term that means success."""
    statuses = []
    for outcome in reply["outcomes"]:
        is_solved = success in outcome["terms"]
        truncated = outcome["out_of_time"] and not (outcome["terminated"] or is_solved)
        over = outcome["terminated"] or outcome["out_of_time"]
        statuses.append(Status(is_solved, over, outcome["reward"], truncated))
    return statuses
