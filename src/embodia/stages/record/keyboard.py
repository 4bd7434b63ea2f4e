"""`record --keyboard`: a person drives the arm from a web page. Time passes only while they press a key."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from embodia import simulators
from embodia.errors import InputError
from embodia.platform import progress, tracking
from embodia.platform.storage.folders import adding
from embodia.platform.storage.output import claim
from embodia.simulators import Arm, Drivable, Simulator
from embodia.stages.protocol import StageResult
from embodia.stages.record.collecting import Tally, file_name
from embodia.stages.record.page import Command, Page

_STEPS_TO_GRIP = 3
_MOST_STEPS = 1000  # an episode's pictures are held in memory, and a key can get stuck


@dataclass
class RecordKeyboard:
    """This stage keeps `episodes` demonstrations that a person drives. A repeat may ask for more."""

    task: str
    episodes: int
    seed: int = 0

    def inputs(self) -> dict[str, Any]:
        return {"task": self.task, "keyboard": True, "seed": self.seed}

    def check(self) -> None:
        self._simulator().close()

    def run(self, out: str | Path) -> StageResult:
        with closing(self._simulator()) as simulator, claim(out, "record", self.inputs()) as out:
            tally = Tally(out)
            if tally.episodes >= self.episodes:
                return StageResult(out, True, {"episodes": tally.episodes})
            with closing(Page()) as page, tracking.run("record", self.inputs() | {"out": out}) as run:
                try:
                    Session(cast(Drivable, simulator), page, out, tally, self.episodes).run(self.seed)
                except KeyboardInterrupt:
                    progress.say(f"{tally.episodes} episodes are in {out}. Repeat the command to go on.")
                    raise
                finally:
                    run.log_metrics([(0, {"episodes": tally.episodes})])
            return StageResult(out, False, {"episodes": tally.episodes})

    def _simulator(self) -> Simulator:
        simulator = simulators.create(self.task)
        if not hasattr(simulator, "drive"):
            raise InputError(
                f"The simulator of {self.task} cannot be driven by keyboard. Record its expert instead."
            )
        return simulator


class Session:
    def __init__(self, simulator: Drivable, page: Page, out: Path, tally: Tally, episodes: int) -> None:
        self._simulator, self._page, self._out, self._tally, self._wanted = (
            simulator,
            page,
            out,
            tally,
            episodes,
        )
        self._announced = False

    def run(self, first_seed: int) -> None:
        progress.say("Starting the simulator.")
        seed, note = max(self._tally.blocks, default=first_seed - 1) + 1, ""
        while self._tally.episodes < self._wanted:
            with adding(self._out) as folder, self._simulator.drive(seed, folder, file_name(seed)) as arm:
                if (verdict := self._attempt(arm, seed, note)) == "keep":
                    arm.save()
            if verdict != "redo":
                self._tally.add(seed, int(verdict == "keep"))
                seed += 1
            if verdict == "keep":
                progress.say(f"Kept {self._tally.episodes} of {self._wanted}.")
            note = {"keep": "Kept.", "discard": "Discarded.", "redo": "The same scene again."}[verdict]
        self._page.show({"phase": "finished", "kept": self._tally.episodes}, {}, {})

    def _attempt(self, arm: Arm, seed: int, note: str) -> str:
        """Returns the person's verdict."""
        steps, grip, phase, views = 0, False, "driving", arm.views()
        self._announce()
        while True:
            state = {"phase": phase, "note": note, "seed": seed, "steps": steps, "grip": grip}
            state |= {"instruction": arm.instruction, "limit": arm.step_limit}
            self._page.show(
                state | {"kept": self._tally.episodes, "wanted": self._wanted}, views, arm.cameras()
            )
            command, note = self._page.next_command(), ""
            if command.do in ("discard", "redo") or (command.do == "keep" and phase == "solved"):
                return command.do
            if command.do == "keep":
                note = "Only a solved episode can be kept."
            elif command.do != "look" and phase == "driving":
                grip ^= command.do == "grip"
                for move in _moves(command):
                    steps += 1
                    if arm.step(move, grip):
                        phase = "solved"
                        break
                if phase == "driving" and steps >= _MOST_STEPS:
                    phase = "too-long"
                views = arm.views()

    def _announce(self) -> None:
        if not self._announced:
            self._announced, port = True, self._page.port
            progress.say(f"Open http://127.0.0.1:{port} to drive the arm. Ctrl-C loses no kept episode.")
            progress.say(
                f"From another machine, first run there: ssh -N -L {port}:127.0.0.1:{port} THIS_HOST"
            )


def _moves(command: Command) -> list[np.ndarray]:
    return [np.zeros(3)] * _STEPS_TO_GRIP if command.do == "grip" else [np.array(command.move)]
