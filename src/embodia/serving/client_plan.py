"""This module keeps a plan for the episode that one client of the policy server is in."""

import asyncio
import time
from dataclasses import replace

from embodia.embodiment import Situation
from embodia.platform.progress import say
from embodia.realtime.live_plan import BackgroundPlanner, LivePlan

_SECONDS_BETWEEN_LOOKS = 0.01


class ClientPlan:
    """A client's plan starts afresh with each episode, of which the protocol has no word.

    An episode begins with another prompt or seed, or when the step goes back. For a client that sends no
    step, it also begins after `episode_gap` seconds of silence.
    """

    def __init__(self, planner: BackgroundPlanner, episode_gap: float) -> None:
        self._planner = planner
        self._episode_gap = episode_gap
        self._live: LivePlan | None = None
        self._last: Situation | None = None
        self._replied_at = 0.0

    async def with_subtask(self, situation: Situation, has_step: bool) -> Situation:
        """Return the situation with the present subtask as its task.

        Only an episode's first request waits for the planner, as the robot has yet to move.
        """
        if self._live is None or self._begins_episode(situation, has_step):
            self.close()
            self._live = LivePlan(situation.task, self._planner)
        live = self._live
        live.update(situation.history[-1])
        while not live.has_begun:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            live.update(situation.history[-1])
        self._last = situation
        return replace(situation, task=live.plan.instruction)

    def note_reply(self) -> None:
        """Start the client's silence now, as the time that the policy took is no part of it."""
        self._replied_at = time.monotonic()

    def close(self) -> None:
        """End the episode, and say so if the planner let it down."""
        if self._live:
            self._live.close()
            if self._live.plan.tally.has_lapses:
                say(f"warning: An episode has ended. {self._live.plan.tally.in_words}")
        self._live = None

    def _begins_episode(self, situation: Situation, has_step: bool) -> bool:
        last = self._last
        if last is None or (situation.task, situation.seed) != (last.task, last.seed):
            return True
        if has_step:
            return situation.step < last.step
        return time.monotonic() - self._replied_at > self._episode_gap
