"""This module connects to Ray: to the cluster at RAY_ADDRESS, or to a private one that stays on loopback."""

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

from embodia.arithmetic import ceil_div
from embodia.errors import InputError, Unfinished
from embodia.platform import processes, progress
from embodia.platform.redaction import redacted
from embodia.platform.storage.files import home

# Every process of a private cluster has this variable. Its value is the cluster's temporary folder.
CLUSTER_MARK = "EMBODIA_CLUSTER"

_SWITCHES_EVERYWHERE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # not a URL, so the "reporting is off" report opens no socket
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the folder and build a new venv
}
_SWITCHES_ON_ONE_MACHINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: bind 127.0.0.1 and look up no address
    "RAY_worker_niceness": "0",
    # Our runtime environment keeps Ray from using the workers that it would start ahead.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
    "SPT_NOENV": "1",  # or Ray's agents write their titles over their environments, and so over our mark
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_LONGEST_SOCKET_FOLDER = 40  # a socket's path has 107 bytes, and Ray adds up to 64
_STARTS = 3  # Ray gives a node 30 seconds to come up, and has no setting for that

_PRIVATE_TOKEN = secrets.token_hex(32)  # a process reads it once, so its clusters share it
_cleanup = contextlib.ExitStack()
_killed_workers: set[str] = set()  # Ray's ids of the workers that we ended on purpose


def is_private() -> bool:
    """Tell whether work runs on a cluster of our own on this machine, and not on the one at RAY_ADDRESS."""
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")


def under_torchrun() -> bool:
    """Tell whether torchrun, or a launcher that sets the same variables, started this process as a rank."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def connect() -> Any:
    """Return the `ray` module, connected. Every use of Ray starts here, as it reads switches on import."""
    if _in_ray_actor():  # its node has set the switches, and those for one machine would cut it off
        return sys.modules["ray"]
    os.environ.update(_SWITCHES_EVERYWHERE)
    if is_private():
        os.environ.update(_SWITCHES_ON_ONE_MACHINE)
        os.environ.setdefault("RAY_AUTH_TOKEN", _PRIVATE_TOKEN)
    import ray

    if not ray.is_initialized():
        _announce_on_stderr(ray._private.worker)
        if is_private():
            _start_private(ray)
        else:
            _join(ray)
        if _in_main_thread():
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's own prints a stack dump
    return ray


def disconnect() -> None:
    """Leave the cluster, and end it if it is private."""
    with contextlib.redirect_stdout(sys.stderr), _ignoring_ctrl_c():
        _cleanup.close()


@contextlib.contextmanager
def as_guest() -> Iterator[None]:
    """Run the block in someone else's program: use their Ray if they have one, and leave all as it was."""
    environment = dict(os.environ)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    try:
        yield
    finally:
        disconnect()
        others = ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "NCCL_DEBUG_FILE")
        for name in (*_SWITCHES_EVERYWHERE, *_SWITCHES_ON_ONE_MACHINE, *others):
            if name in environment:
                os.environ[name] = environment[name]
            else:
                os.environ.pop(name, None)
        if on_sigterm is not None and _in_main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)


def log_folder() -> Path:
    """Return the folder that keeps the logs of the latest private cluster."""
    return home() / "ray-logs"


def own_address() -> str:
    """Return the IP address of the node that this worker runs on."""
    import ray

    return ray.util.get_node_ip_address()


def count(resource: str) -> int:
    """Return how much the cluster has of a resource, such as "CPU" or "GPU"."""
    return int(connect().cluster_resources().get(resource, 0))


def share(available: int, workers: int) -> float:
    """Return each worker's claim on a resource: 1, or less where asking for 1 would wait for ever."""
    if workers <= available:
        return 1
    percent = 100 // ceil_div(workers, available)
    return percent / 100


def expect_death(worker_id: str) -> None:
    """Keep Ray from announcing the death of a worker that we are about to kill.

    Ray takes any kill from outside for a crash, and prints a paragraph that blames a lack of memory.
    """
    if not _killed_workers:
        _drop_expected_deaths(connect()._private.worker)
    _killed_workers.add(worker_id)


def _drop_expected_deaths(ray_worker: Any) -> None:
    announce = ray_worker.print_to_stdstream

    def unless_expected(message: dict[str, Any], *arguments: Any, **options: Any) -> None:
        text = "\n".join(message["lines"])
        if not any(f"Worker ID: {worker_id}" in text for worker_id in tuple(_killed_workers)):
            announce(message, *arguments, **options)

    ray_worker.print_to_stdstream = unless_expected


def _announce_on_stderr(ray_worker: Any) -> None:
    """Move Ray's announcements of a lost node or worker off stdout, where they would break our JSON."""
    announce = ray_worker.print_to_stdstream

    def on_stderr(message: dict[str, Any], *arguments: Any, **options: Any) -> None:
        announce(message | {"is_err": True}, *arguments, **options)

    ray_worker.print_to_stdstream = on_stderr


def _join(ray: Any) -> None:
    """Join the cluster at RAY_ADDRESS. Ray itself tries again while that cluster is slow."""
    where = f"RAY_ADDRESS={os.environ['RAY_ADDRESS']}"
    _cleanup.callback(ray.shutdown)
    try:
        ray.init(**_QUIET)
    except ray.exceptions.AuthenticationError as error:
        raise InputError(
            f"The Ray cluster at {where} asks for its token. Set RAY_AUTH_TOKEN to the one that its head has."
        ) from error
    except ConnectionError as error:
        raise InputError(
            f"No Ray cluster answers at {where}. Start it, or unset the variable to run on this machine."
        ) from error


def _start_private(ray: Any) -> None:
    """Start a private cluster. A failed start is made again, as a busy machine misses Ray's deadlines."""
    for attempt in range(1, _STARTS + 1):
        try:
            return _start_once(ray)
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


def _start_once(ray: Any) -> None:
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # the calling program may have imported Ray first
    scratch = _new_scratch_path()
    # The reaper comes first and goes last, so that a kill at any moment leaves nothing behind.
    _cleanup.enter_context(processes.reaper(CLUSTER_MARK, str(scratch), folder=scratch))
    scratch.mkdir(mode=0o700)
    _cleanup.callback(_remove_keeping_logs, scratch)
    # `ray.shutdown` misses workers that were still starting, and a worker's own children.
    _cleanup.callback(processes.kill_marked, CLUSTER_MARK, str(scratch))
    _cleanup.callback(ray.shutdown)
    # Ray asks three clouds' metadata servers where it runs unless its home holds this file. So its
    # daemons get a home of their own, and workers get the user's back, with its tokens and caches.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    user_home = str(Path.home())
    os.environ.update({"HOME": str(scratch), CLUSTER_MARK: str(scratch)})
    # Slurm and `timeout` send SIGTERM to all our processes. With this mask, Ray's live until we have saved.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            runtime_env={"env_vars": {"HOME": user_home}},
            _temp_dir=str(scratch),
            **_QUIET,
        )
    finally:
        os.environ["HOME"] = user_home
        del os.environ[CLUSTER_MARK]
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _new_scratch_path() -> Path:
    """Choose a private cluster's temporary folder, with a path that is short enough for Ray's sockets."""
    name = f"embodia-{secrets.token_urlsafe(6)}"
    path = Path(tempfile.gettempdir(), name)
    return path if len(str(path)) <= _LONGEST_SOCKET_FOLDER else Path("/tmp", name)


def _remove_keeping_logs(scratch: Path) -> None:
    shutil.rmtree(log_folder(), ignore_errors=True)
    with contextlib.suppress(OSError):
        shutil.copytree(scratch / "session_latest/logs", log_folder(), copy_function=_copy_redacted)
    shutil.rmtree(scratch, ignore_errors=True)


def _copy_redacted(log: str, copy: str) -> None:
    Path(copy).write_text(redacted(Path(log).read_text(errors="replace")))


def _in_ray_actor() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Ignore Ctrl-C during the block, as a second one would leave Ray half stopped."""
    if not _in_main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before or signal.default_int_handler)
