"""This module holds `record --keyboard`, in which a person drives the arm from a web page.

The simulator's time passes only while they press a key.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np

from embodia.errors import InputError
from embodia.platform import progress, tracking
from embodia.platform.storage.folders import adding
from embodia.platform.storage.output import claim
from embodia.simulators import Arm, Drivable, Simulator
from embodia.stages.protocol import StageResult
from embodia.stages.record.collecting import BlockLog, file_name
from embodia.stages.record.options import as_inputs, open_simulator
from embodia.stages.record.page import Command, Page
from embodia.wording import counted

_STEPS_TO_GRIP = 3
_MAX_STEPS = 1000  # an episode's pictures are held in memory, and a key can get stuck
_NOTES_AFTER_DECISION = {"keep": "Kept.", "discard": "Discarded.", "redo": "The same scene again."}


@dataclass
class RecordKeyboard:
    """This stage keeps `episodes` demonstrations that a person drives. A repeat may ask for more."""

    task: str
    episodes: int
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)  # of the simulator

    def inputs(self) -> dict[str, Any]:
        return {"task": self.task, "keyboard": True, "seed": self.seed} | as_inputs(self.options)

    def check(self) -> None:
        self._simulator().close()

    def run(self, out: str | Path) -> StageResult:
        with closing(self._simulator()) as simulator, claim(out, "record", self.inputs()) as out:
            log = BlockLog(out)
            if log.episodes >= self.episodes:
                return StageResult(out, True, {"episodes": log.episodes})
            with closing(Page()) as page, tracking.run("record", self.inputs() | {"out": out}) as run:
                try:
                    KeyboardSession(cast(Drivable, simulator), page, out, log, self.episodes).run(self.seed)
                except KeyboardInterrupt:
                    kept = counted("episode", log.episodes)
                    progress.say(f"{out} holds {kept}. Repeat the command to go on.")
                    raise
                finally:
                    run.log_metrics([(0, {"episodes": log.episodes})])
            return StageResult(out, False, {"episodes": log.episodes})

    def _simulator(self) -> Simulator:
        simulator = open_simulator(self.task, self.options)
        if not hasattr(simulator, "drive"):
            raise InputError(
                f"The simulator of {self.task} cannot be driven by keyboard. Record its expert instead."
            )
        return simulator


class KeyboardSession:
    """A session offers the person one scene after another, until they have kept `episodes` demonstrations."""

    def __init__(self, simulator: Drivable, page: Page, out: Path, log: BlockLog, episodes: int) -> None:
        self._simulator = simulator
        self._page = page
        self._out = out
        self._log = log
        self._wanted = episodes
        self._announced = False

    def run(self, first_seed: int) -> None:
        """Record from `first_seed` on, or from after the last scene that was kept or discarded."""
        progress.say("Starting the simulator.")
        finished_seeds = self._log.episodes_by_first_seed
        seed = max(finished_seeds) + 1 if finished_seeds else first_seed
        note = ""
        while self._log.episodes < self._wanted:
            with adding(self._out) as folder, self._simulator.drive(seed, folder, file_name(seed)) as arm:
                decision = self._drive(arm, seed, note)
                if decision == "keep":
                    arm.save()
            if decision == "keep":
                self._log.add(seed, 1)
                seed += 1
                progress.say(f"Kept {self._log.episodes} of {self._wanted}.")
            elif decision == "discard":
                self._log.add(seed, 0)
                seed += 1
            note = _NOTES_AFTER_DECISION[decision]
        self._page.show({"phase": "finished", "kept": self._log.episodes}, {}, {})

    def _drive(self, arm: Arm, seed: int, note: str) -> str:
        """Let the person drive one episode, and return their decision: keep, discard or redo."""
        steps = 0
        grip = False
        phase = "driving"
        views = arm.views()
        self._announce()
        while True:
            state = {
                "phase": phase,
                "note": note,
                "seed": seed,
                "steps": steps,
                "grip": grip,
                "instruction": arm.instruction,
                "limit": arm.step_limit,
                "kept": self._log.episodes,
                "wanted": self._wanted,
            }
            self._page.show(state, views, arm.cameras())
            note = ""
            command = self._page.next_command()
            if command.do in ("discard", "redo") or (command.do == "keep" and phase == "solved"):
                return command.do
            if command.do == "keep":
                note = "Only a solved episode can be kept."
            elif command.do != "look" and phase == "driving":
                if command.do == "grip":
                    grip = not grip
                for move in _moves(command):
                    steps += 1
                    if arm.step(move, grip):
                        phase = "solved"
                        break
                if phase == "driving" and steps >= _MAX_STEPS:
                    phase = "too-long"
                views = arm.views()

    def _announce(self) -> None:
        """Print the page's address, once, when there is a first scene to show."""
        if self._announced:
            return
        self._announced = True
        port = self._page.port
        progress.say(f"Open http://127.0.0.1:{port} to drive the arm. Ctrl-C loses no kept episode.")
        progress.say(f"From another machine, first run there: ssh -N -L {port}:127.0.0.1:{port} THIS_HOST")


def _moves(command: Command) -> list[np.ndarray]:
    """Return a move for each step that a command takes. The arm stands still while its gripper moves."""
    if command.do == "grip":
        return [np.zeros(3)] * _STEPS_TO_GRIP
    return [np.array(command.move)]
