"""This module runs a server in a thread of its own, as a notebook's thread already has an event loop."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractAsyncContextManager, contextmanager


@contextmanager
def in_background(listening: AbstractAsyncContextManager[None]) -> Iterator[Future[None]]:
    """Keep `listening` open during the block.

    The future is done early only if the server has failed, and leaving the block then raises its error.
    """
    started: Future[None] = Future()
    stopping: Future[None] = Future()

    async def serve_until_stopped() -> None:
        async with listening:
            started.set_result(None)
            await asyncio.wrap_future(stopping)

    with ThreadPoolExecutor(1, thread_name_prefix="server") as thread:
        serving = thread.submit(asyncio.run, serve_until_stopped())
        try:
            wait([started, serving], return_when=FIRST_COMPLETED)
            if serving.done():
                serving.result()
            yield serving
        finally:
            stopping.set_result(None)
        serving.result()
