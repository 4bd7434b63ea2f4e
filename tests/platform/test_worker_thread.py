"""A simulator's OpenGL context belongs to one thread, so a worker's jobs must all run in the same."""

import threading
from concurrent.futures import ThreadPoolExecutor

from embodia.platform.cluster.worker import Host


def test_jobs_run_in_one_thread_whichever_thread_hands_them_over():
    host = Host(lambda: lambda job: threading.current_thread(), {})
    with ThreadPoolExecutor() as other:
        threads = [host.work("first"), other.submit(host.work, "second").result()]
    assert isinstance(threads[0], threading.Thread) and threads[0] is threads[1]
