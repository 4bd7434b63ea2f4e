"""Answers many clients with one policy, which computes in a thread of its own."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from embodia.embodiment import Situation

Act = Callable[[Sequence[Situation]], np.ndarray]  # to actions [situations, steps, width]

LARGEST_BATCH = 16


class Batcher:
    """Requests that arrive while the policy computes make up its next batch, so none waits for company."""

    def __init__(self, act: Act) -> None:
        self._act = act
        self._waiting: asyncio.Queue[tuple[Situation, asyncio.Future[np.ndarray]]] = asyncio.Queue()

    async def ask(self, situation: Situation) -> np.ndarray:
        answer = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait((situation, answer))
        return await answer

    async def run(self) -> None:
        with ThreadPoolExecutor(1) as thread:
            while True:
                batch = [await self._waiting.get()]
                while len(batch) < LARGEST_BATCH and not self._waiting.empty():
                    batch.append(self._waiting.get_nowait())
                situations, answers = zip(*batch, strict=True)
                results = await asyncio.wrap_future(thread.submit(self._results, situations))
                for answer, result in zip(answers, results, strict=True):
                    if answer.cancelled():
                        continue
                    if isinstance(result, Exception):
                        answer.set_exception(result)
                    else:
                        answer.set_result(result)

    def _results(self, situations: Sequence[Situation]) -> list[np.ndarray | Exception]:
        """A batch that fails is halved, so neither one bad request nor a lack of memory fails the rest."""
        try:
            return list(self._act(situations))
        except Exception as error:
            if len(situations) == 1:
                return [error]
        half = len(situations) // 2
        return self._results(situations[:half]) + self._results(situations[half:])
