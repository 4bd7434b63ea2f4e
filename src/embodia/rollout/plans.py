"""This module runs a planner above the policy in a simulator, where its time is counted in steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from embodia.embodiment import Observation
from embodia.policies.planning import Question
from embodia.policies.planning_settings import Questioner
from embodia.realtime.plan import Answer, Plan
from embodia.simulators import Scenes, TellsSubtasks

type AskPlanner = Callable[[Sequence[Question]], Sequence[Answer]]


@dataclass(frozen=True)
class Planning:
    """These settings say who names the subtasks in a rollout, and when."""

    interval: int  # steps from one question to the next
    latency: int  # steps that each answer takes. The first takes none, as the robot has yet to move
    model: tuple[Questioner, AskPlanner] | None = None  # without one, the scenes tell their true subtasks


class BlockPlans:
    """This class holds a plan for each episode of a block. All are asked at the same steps, in one batch."""

    def __init__(self, scenes: Scenes, planning: Planning) -> None:
        self.plans = [Plan(goal, planning.interval) for goal in scenes.instructions]
        self._scenes = scenes
        self._planning = planning
        self._step = -1
        self._under_way: dict[int, Answer] = {}  # by episode
        self._arrival = 0  # the step at which those arrive

    def start_step(self, running: Sequence[int]) -> list[int]:
        """Deliver the answers that arrive at this step. Return the episodes whose pictures `ask` needs."""
        self._step += 1
        for episode in running:
            self.plans[episode].advance(self._step)
        self._deliver(running)
        return self._due(running) if self._planning.model else []

    def ask(self, running: Sequence[int], seen: Mapping[int, Observation]) -> None:
        """Ask about the episodes that are due."""
        due = self._due(running)
        if due:
            self._under_way = dict(zip(due, self._answers(due, seen), strict=True))
            self._arrival = self._step + self._planning.latency if self._step else 0
            self._deliver(running)

    def _due(self, running: Sequence[int]) -> list[int]:
        return [episode for episode in running if self.plans[episode].is_due]

    def _answers(self, episodes: Sequence[int], seen: Mapping[int, Observation]) -> Sequence[Answer]:
        so_far = {episode: self.plans[episode].request() for episode in episodes}
        if self._planning.model is None:
            assert isinstance(self._scenes, TellsSubtasks)
            return list(map(Answer, self._scenes.subtasks(episodes)))
        questioner, ask = self._planning.model
        return ask(
            [questioner.question(seen[one].pictures, self.plans[one].goal, so_far[one]) for one in episodes]
        )

    def _deliver(self, running: Sequence[int]) -> None:
        if self._step == self._arrival:
            for episode in self._under_way.keys() & running:
                self.plans[episode].receive(self._under_way.pop(episode))
