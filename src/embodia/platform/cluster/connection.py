"""Ray: the cluster at RAY_ADDRESS, or else a private one that stays on loopback."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from embodia.errors import InputError, Unfinished
from embodia.platform import progress
from embodia.platform.redaction import redacted
from embodia.platform.storage.files import home

_EVERYWHERE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # not a URL, so the "reporting is off" report opens no socket
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the folder and build a new venv
}
_ON_ONE_MACHINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: bind 127.0.0.1 and look up no address
    "RAY_worker_niceness": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_LONGEST_SOCKET_FOLDER = 40  # a socket's path has 107 bytes, and Ray adds up to 64
_STARTS = 3  # Ray gives a node 30 seconds to come up, and has no setting for that

_PRIVATE_TOKEN = secrets.token_hex(32)  # a process reads it once, so its clusters share it
_cleanup = contextlib.ExitStack()


def is_private() -> bool:
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")


def connect() -> Any:
    """The `ray` module, connected. Every use of Ray starts here: it reads its switches on import."""
    os.environ.update(_EVERYWHERE)
    if is_private():
        os.environ.update(_ON_ONE_MACHINE)
        os.environ.setdefault("RAY_AUTH_TOKEN", _PRIVATE_TOKEN)
    import ray

    if not ray.is_initialized():
        _keep_off_stdout(ray._private.worker)
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        if is_private():
            _start_private(ray, quiet)
        else:
            _join(ray, quiet)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's own prints a stack dump
    return ray


def _keep_off_stdout(worker: Any) -> None:
    """Ray announces a lost node or worker there, in the middle of our JSON."""
    printing = worker.print_to_stdstream
    worker.print_to_stdstream = lambda data, *more, **options: printing(
        data | {"is_err": True}, *more, **options
    )


def _join(ray: Any, options: dict[str, Any]) -> None:
    """This process joins the cluster at RAY_ADDRESS. Ray itself tries again while that cluster is slow."""
    where = f"RAY_ADDRESS={os.environ['RAY_ADDRESS']}"
    _cleanup.callback(ray.shutdown)
    try:
        ray.init(**options)
    except ray.exceptions.AuthenticationError as error:
        raise InputError(
            f"The Ray cluster at {where} asks for its token. Set RAY_AUTH_TOKEN to the one that its head has."
        ) from error
    except ConnectionError as error:
        raise InputError(
            f"No Ray cluster answers at {where}. Start it, or unset the variable to run on this machine."
        ) from error


def _start_private(ray: Any, options: dict[str, Any]) -> None:
    """A start that fails is cleared away and made again, because a busy machine misses Ray's deadlines."""
    for attempt in range(1, _STARTS + 1):
        try:
            return _start_once(ray, options)
        except Exception as error:  # Ray raises the bare class for a timeout
            disconnect()
            if attempt < _STARTS:
                progress.say(f"Ray did not start. Trying again ({attempt + 1} of {_STARTS}).")
                continue
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise Unfinished(
                f"Ray did not start in {_STARTS} tries ({cause}). If the machine is busy or short of memory, "
                f"give the command again when it is not. Ray's logs are in {log_folder()}."
            ) from error


def _start_once(ray: Any, options: dict[str, Any]) -> None:
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # the calling program may have imported Ray first
    short = len(tempfile.gettempdir()) + len("/embodia-12345678") <= _LONGEST_SOCKET_FOLDER
    scratch = Path(tempfile.mkdtemp(prefix="embodia-", dir=None if short else "/tmp"))
    _cleanup.callback(_remove_keeping_logs, scratch)
    _cleanup.callback(_end_processes, scratch)
    _cleanup.callback(ray.shutdown)
    # Ray asks three clouds' metadata servers where it runs unless its home holds this file. So its
    # daemons get a home of their own, and workers get the user's back, with its tokens and caches.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    user_home = str(Path.home())
    os.environ.update(HOME=str(scratch), EMBODIA_CLUSTER=str(scratch))
    # Slurm and `timeout` send SIGTERM to all our processes. With this mask, Ray's live until we have saved.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            runtime_env={"env_vars": {"HOME": user_home}},
            _temp_dir=str(scratch),
            **options,
        )
    finally:
        os.environ["HOME"] = user_home
        del os.environ["EMBODIA_CLUSTER"]
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _end_processes(scratch: Path) -> None:
    """Ends what `ray.shutdown` missed: workers that were still starting, and a worker's own children."""
    ours = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("EMBODIA_CLUSTER") == str(scratch):
                process.kill()
                ours.append(process)
    psutil.wait_procs(ours, timeout=5)


def log_folder() -> Path:
    """Where the logs of the latest private cluster are kept."""
    return home() / "ray-logs"


def _remove_keeping_logs(scratch: Path) -> None:
    shutil.rmtree(log_folder(), ignore_errors=True)
    with contextlib.suppress(OSError):
        shutil.copytree(scratch / "session_latest/logs", log_folder(), copy_function=_copy_redacted)
    shutil.rmtree(scratch, ignore_errors=True)


def _copy_redacted(log: str, copy: str) -> None:
    Path(copy).write_text(redacted(Path(log).read_text(errors="replace")))


def disconnect() -> None:
    """Leaves the cluster, and ends it if it is private."""
    with contextlib.redirect_stdout(sys.stderr), _ignoring_ctrl_c():
        _cleanup.close()


@contextlib.contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Ignore Ctrl-C during the block, as a second one would leave Ray half stopped."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before or signal.default_int_handler)


@contextlib.contextmanager
def as_guest() -> Iterator[None]:
    """In someone else's program: it uses their Ray, if they are connected, and leaves all as it was."""
    environment, on_sigterm = dict(os.environ), signal.getsignal(signal.SIGTERM)
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    try:
        yield
    finally:
        disconnect()
        for name in (*_EVERYWHERE, *_ON_ONE_MACHINE, "RAY_ADDRESS", "RAY_AUTH_TOKEN"):
            os.environ.pop(name, None)
            os.environ.update({name: environment[name]} if name in environment else {})
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)


def own_address() -> str:
    """In a worker: its node's."""
    import ray

    return ray.util.get_node_ip_address()


def count(resource: str) -> int:
    """How many of "CPU" or "GPU" the cluster has."""
    return int(connect().cluster_resources().get(resource, 0))


def share(available: int, workers: int) -> float:
    """Each worker's claim on a resource: one, or less where asking for one would wait for ever."""
    return 1 if workers <= available else (100 // -(-workers // available)) / 100
