"""This module answers many clients with one policy, which computes in a thread of its own."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from embodia.embodiment import Situation
from embodia.realtime.warm_up import Act

LARGEST_BATCH = 16


class Batcher:
    """A batcher groups the requests that arrive while the policy computes into its next batch.

    An idle policy starts on a single request, so none ever waits for a batch to fill.
    """

    def __init__(self, act: Act) -> None:
        self._act = act
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="policy")
        self._waiting: asyncio.Queue[tuple[Situation, asyncio.Future[np.ndarray]]] = asyncio.Queue()

    def compute(self, situations: Sequence[Situation]) -> np.ndarray:
        """Run the policy on its thread, and wait. A warm-up on another thread would be partly lost."""
        return self._thread.submit(self._act, situations).result()

    def close(self) -> None:
        """Wait for the batch that is being computed, and end the thread."""
        self._thread.shutdown()

    async def infer(self, situation: Situation) -> np.ndarray:
        """Wait for the actions for one situation, [steps, action_dim], or raise the policy's error."""
        future = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait((situation, future))
        return await future

    async def run(self) -> None:
        """Compute batch after batch, until this task is cancelled."""
        while True:
            batch = [await self._waiting.get()]
            while len(batch) < LARGEST_BATCH and not self._waiting.empty():
                batch.append(self._waiting.get_nowait())
            situations, futures = zip(*batch, strict=True)
            results = await asyncio.wrap_future(self._thread.submit(self._compute, situations))
            for future, result in zip(futures, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)

    def _compute(self, situations: Sequence[Situation]) -> list[np.ndarray | Exception]:
        """Return each situation's actions, or the error that it caused.

        A batch that fails is halved, so neither one bad request nor a lack of memory fails the rest.
        """
        try:
            return list(self._act(situations))
        except Exception as error:
            if len(situations) == 1:
                return [error]
        half = len(situations) // 2
        return self._compute(situations[:half]) + self._compute(situations[half:])
