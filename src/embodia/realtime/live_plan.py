"""This module runs a plan against a clock, with the planner in the background."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache

from embodia.embodiment import Observation
from embodia.errors import InputError
from embodia.platform.progress import say
from embodia.policies import planning
from embodia.policies.planning import Planner, Question
from embodia.policies.planning_settings import LiveAskingSettings, Questioner
from embodia.realtime.plan import Answer, Plan
from embodia.realtime.warm_up import ANY_TASK, blank_picture

_WARNINGS_REMEMBERED = 64


class BackgroundPlanner:
    """This class puts questions to a planner without waiting. It serves any number of episodes.

    A model in this process answers one question at a time, in a thread that is not the policy's.
    """

    def __init__(
        self,
        load: Callable[[], Planner],
        is_served: bool,
        questioner: Questioner,
        settings: LiveAskingSettings,
    ) -> None:
        self.questioner = questioner
        self.settings = settings
        self.warn_once = lru_cache(_WARNINGS_REMEMBERED)(lambda text: say(f"warning: {text}"))
        self._load = load
        self._is_served = is_served
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="planner")
        self._planner: Planner

    def start(self) -> Future[None]:
        """Start to load the planner and to try a question. The result raises what the user must mend."""
        return self._thread.submit(self._start)

    def ask(self, question: Question) -> Future[str | None]:
        """Start the work on a question. The result is as that of `planning.parse`."""
        if not self._is_served:
            return self._thread.submit(self._answer, question)
        future: Future[str | None] = Future()

        def answer() -> None:
            try:
                future.set_result(self._answer(question))
            except Exception as error:
                future.set_exception(error)

        # The program's exit waits for a pool's threads, and so it would for a server that hangs.
        future.set_running_or_notify_cancel()
        threading.Thread(target=answer, name="planner", daemon=True).start()
        return future

    def close(self) -> None:
        """Drop the questions that are still waiting."""
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _start(self) -> None:
        self._planner = self._load()
        blank = {name: blank_picture() for name, *_ in self.questioner.cameras}
        question = self.questioner.question(blank, ANY_TASK, ())
        if not self._is_served:
            self._answer(question)
            return
        # A server that is slow or fails may recover, and one that refuses the request will not.
        for tried in wait([self.ask(question)], self.settings.wait).done:
            if isinstance(tried.exception(), InputError):
                tried.result()

    def _answer(self, question: Question) -> str | None:
        return planning.ask(self._planner, [question])[0]


class LivePlan:
    """A live plan asks the planner about one episode as time passes, and never waits for it.

    Its time starts when the first answer has come, or when that has taken too long.
    """

    def __init__(self, goal: str, planner: BackgroundPlanner) -> None:
        self.plan = Plan(goal, planner.settings.interval)
        self._planner = planner
        self._begins_by = time.monotonic() + planner.settings.wait
        self._began_at: float | None = None
        self._answer: Future[str | None] = Future()
        self._answered_at: list[float] = []  # holds the time once the open question is answered

    @property
    def has_begun(self) -> bool:
        """Whether the robot may move."""
        return self._began_at is not None

    def update(self, observation: Observation) -> None:
        """Take the planner's answer if it has come, and ask about `observation` if a question is due."""
        plan = self.plan
        now = time.monotonic()
        has_answer = plan.is_waiting and bool(self._answered_at)
        if self._began_at is None and (has_answer or now >= self._begins_by):
            self._began_at = now
        if has_answer:
            self._advance(self._answered_at[0])  # it is not late just because nobody looked sooner
            self._take_answer()
        self._advance(now)
        if plan.is_due:
            question = self._planner.questioner.question(observation.pictures, plan.goal, plan.request())
            answered_at = self._answered_at = []
            self._answer = self._planner.ask(question)
            self._answer.add_done_callback(lambda _: answered_at.append(time.monotonic()))

    def close(self) -> None:
        """Withdraw the open question, so that it holds up no other episode's."""
        self._answer.cancel()

    def _advance(self, now: float) -> None:
        if self._began_at is not None:
            self.plan.advance(max(now - self._began_at, 0))

    def _take_answer(self) -> None:
        error = self._answer.exception()
        answer = Answer.of_error(error) if error else Answer(self._answer.result())
        self.plan.receive(answer)
        if answer.fault:
            self._planner.warn_once(f"{answer.fault} The last subtask holds.")
