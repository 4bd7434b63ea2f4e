"""This module fits a planner to a suite, and asks it from the workers of an evaluation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from pydantic import NonNegativeInt

from embodia.checkpoints import planner_ref
from embodia.checkpoints.planner_ref import SIMULATOR, PlannerRef
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.verdict import PlannerRecord
from embodia.platform.cluster import worker_pool
from embodia.policies import planning
from embodia.policies.planning import Planner, Question
from embodia.policies.planning_settings import SECTION, AskingSettings
from embodia.realtime.plan import Answer
from embodia.rollout.plans import Planning
from embodia.rollout.workers import LONG_WAIT, ActionRequest, PolicyWorker, WorkerSettings


class EvalAskingSettings(AskingSettings):
    """These settings add the planner's delay, which is stated and not measured, so that results repeat."""

    latency: NonNegativeInt = 0
    """In `eval`, each answer of the planner arrives this many steps after its question, however long it
    really took. The first arrives before the robot moves."""
    ALWAYS_STORED = ("interval", "latency")


@dataclass(frozen=True)
class EvalPlanner:
    """This is the planner above every policy of an evaluation: a `model`, or else the simulator's truth."""

    settings: EvalAskingSettings
    model: PlannerRef | None
    subtasks: Sequence[str]  # all that it can name, or none if they are not known ahead

    @classmethod
    def open(cls, name: str, settings: EvalAskingSettings, suite: ResolvedSuite) -> Self:
        """Find the planner that --planner names, and refuse it if it does not fit each task."""
        if name != SIMULATOR:
            model = planner_ref.resolve(name, settings)
            for embodiment in suite.embodiments.values():
                model.questioner(embodiment.cameras, settings)
            return cls(settings, model, settings.subtasks)
        for key in settings.model_fields_set - {"interval", "latency"}:
            raise InputError(f"{SECTION}.{key} does not go with the simulator's subtasks. Remove the key.")
        for task, texts in suite.subtasks.items():
            if not texts:
                raise InputError(f"{task} tells no subtasks. Give a planner's run, folder or address.")
        return cls(settings, None, [text for texts in suite.subtasks.values() for text in texts])

    @property
    def is_local(self) -> bool:
        """Whether the workers hold the planner's weights."""
        return self.model is not None and not self.model.is_served

    @property
    def record(self) -> PlannerRecord:
        """What results store of the planner."""
        if self.model is None:
            return PlannerRecord.of(SIMULATOR, SIMULATOR, self.settings)
        return PlannerRecord.of(self.model.name, self.model.identity, self.settings, self.model.record)

    def planning(self, robot: Embodiment, ask: Callable[["SubtaskRequest"], list[Answer]]) -> Planning:
        """Return the settings of a rollout with this planner, in which `ask` reaches the model."""
        interval = max(round(self.settings.interval * robot.fps), 1)
        if self.model is None:
            return Planning(interval, self.settings.latency)

        def answers(questions: Sequence[Question]) -> list[Answer]:
            worker_pool.expect(worker_pool.SERVICE, LONG_WAIT)
            return ask(SubtaskRequest(questions))

        questioner = self.model.questioner(robot.cameras, self.settings)
        return Planning(interval, self.settings.latency, (questioner, answers))


class SubtaskRequest(NamedTuple):
    """A simulator worker asks the planner about some episodes."""

    questions: Sequence[Question]


class PlannerWorker:
    """A planner worker loads the planner at the first request, and answers a block's questions together."""

    def __init__(self, planner: EvalPlanner | None) -> None:
        self._model = planner.model if planner else None

    def __call__(self, request: SubtaskRequest) -> list[Answer]:
        planner = self._planner
        try:
            return list(map(Answer, planning.ask(planner, request.questions)))
        except InputError:
            raise
        except Exception as error:
            return [Answer.of_error(error)] * len(request.questions)

    @cached_property
    def _planner(self) -> Planner:
        assert self._model
        return self._model.load()


class ModelWorker:
    """This policy worker also holds the planner, so that a GPU has one copy for all of its simulators."""

    def __init__(self, planner: EvalPlanner | None, settings: WorkerSettings) -> None:
        self._workers: Mapping[type, Callable[[Any], Any]] = {
            ActionRequest: PolicyWorker(settings),
            SubtaskRequest: PlannerWorker(planner),
        }

    def __call__(self, request: ActionRequest | SubtaskRequest) -> Any:
        return self._workers[type(request)](request)
