"""This module starts a simulator's own Python, and calls the bridge that runs in it."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from embodia.errors import InputError
from embodia.simulators.external import server
from embodia.simulators.external.server import Message

_HIDDEN_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")  # they would give it Embodia's packages
_LOG_TAIL_BYTES = 2000
# A process that ends with one of these errors could not even load its scripts.
_WRONG_PYTHON_ERRORS = ("ModuleNotFoundError", "ImportError", "SyntaxError")


@dataclass(frozen=True)
class Installation:
    """An installation is a simulator in a Python environment of its own."""

    name: str  # the simulator's, for messages
    root: Path  # the folder that it runs in
    python: str  # the absolute path of its interpreter
    advice: str  # a sentence that tells the user what to do if a module or a file is missing


class ExternalProcess:
    """An external process runs a bridge in an installation. `server.py` says what a bridge must define.

    It ends, with its children, on `close` or when this process ends. A call raises `InputError` if the
    bridge refuses it, or the installation lacks a module or a file. It raises `RuntimeError` after any other
    error, a crash or a timeout.
    """

    def __init__(self, installation: Installation, bridge: Path, *arguments: str, timeout: float) -> None:
        """Start the process. The bridge's `create` gets `arguments`; a reply may take `timeout` seconds."""
        self._installation = installation
        self._timeout = timeout
        self._connection, child_end = Pipe()
        # A simulator may print at every step, so its output is shown only if it crashes or hangs.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with child_end:
            descriptor = child_end.fileno()
            self._process = subprocess.Popen(
                [installation.python, server.__file__, str(descriptor), str(os.getpid()), bridge, *arguments],
                cwd=installation.root,
                env=_environment_variables(installation.python),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[descriptor],
                process_group=0,  # a group of its own can be killed with all its children
            )

    def call(self, method: str, **arguments: Any) -> Message:
        """Call a method of the bridge that streams nothing, and return its result."""
        [result] = self.stream(method, **arguments)
        return result

    def stream(self, method: str, **arguments: Any) -> Iterator[Message]:
        """Call a method of the bridge. Yield each message that it streams, and last its result.

        Read them all before the next call.
        """
        try:
            server.send_message(self._connection, {"method": method, "arguments": arguments})
            while "streamed" in (reply := self._receive()):
                yield reply["streamed"]
        except (EOFError, OSError) as error:
            raise self._lost_process_error(error) from error
        if "refusal" in reply:
            raise InputError(reply["refusal"])
        if reply.get("missing"):
            raise self._installation_error(reply["error"])
        if "error" in reply:
            raise RuntimeError(f"{self._installation.name} failed:\n{reply['error']}")
        yield reply["result"]

    def close(self) -> None:
        """Kill the process and its children."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._log.close()

    def _receive(self) -> Message:
        if not self._connection.poll(self._timeout):
            raise TimeoutError
        return server.receive_message(self._connection)

    def _lost_process_error(self, error: Exception) -> Exception:
        """Explain, from the end of its output, why the process ended or did not answer."""
        log_size = os.fstat(self._log.fileno()).st_size
        self._log.seek(max(log_size - _LOG_TAIL_BYTES, 0))
        output = self._log.read().decode(errors="replace").strip()
        if _last_line(output).startswith(_WRONG_PYTHON_ERRORS):
            return self._installation_error(output)
        cause = f"gave no answer in {self._timeout} s" if isinstance(error, TimeoutError) else "ended"
        return RuntimeError(f"{self._installation.name}'s process {cause}. Its last output:\n{output}")

    def _installation_error(self, traceback: str) -> InputError:
        installation = self._installation
        return InputError(
            f"{installation.name} in {installation.root} does not run ({_last_line(traceback)}). "
            f"{installation.advice}"
        )


def _environment_variables(python: str) -> dict[str, str]:
    """Return this process's variables, changed to favour the other environment's packages and tools."""
    variables = {name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES}
    variables["PATH"] = os.pathsep.join([str(Path(python).parent), *os.get_exec_path()])
    return variables


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
