"""Our end of the bridge."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import numpy as np

from embodia.errors import InputError
from embodia.simulators.robotwin.checkout import PYTHON, Checkout

_PATIENCE = 1800  # seconds for one reply; cuRobo compiles its kernels on first use
_OURS = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")  # variables that would give it our packages
_LOG_TAIL = 2000
_WRONG_PYTHON = ("ModuleNotFoundError", "ImportError", "SyntaxError")  # if the bridge itself ends so


class Process:
    def __init__(self, checkout: Checkout, task: str) -> None:
        self._checkout = checkout
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - RoboTwin prints at every step
        variables = {name: value for name, value in os.environ.items() if name not in _OURS}
        variables["PATH"] = os.pathsep.join([str(Path(checkout.python).parent), *os.get_exec_path()])
        script = Path(__file__).with_name("bridge.py")
        with theirs:
            self._process = subprocess.Popen(
                [checkout.python, script, task, str(theirs.fileno()), str(os.getpid())],
                cwd=checkout.root,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def call(self, name: str, **arguments: Any) -> dict[str, Any]:
        [reply] = self.stream(name, **arguments)
        return reply

    def stream(self, name: str, **arguments: Any) -> Iterator[dict[str, Any]]:
        try:
            self._connection.send_bytes(json.dumps({"call": name, **arguments}).encode())
            while (reply := self._receive()).get("more"):
                yield reply
        except (EOFError, OSError) as error:
            cause = f"gave no answer in {_PATIENCE} s" if isinstance(error, TimeoutError) else "ended"
            self._log.seek(max(os.fstat(self._log.fileno()).st_size - _LOG_TAIL, 0))
            last_words = self._log.read().decode(errors="replace").strip()
            if last_words.rpartition("\n")[2].startswith(_WRONG_PYTHON):
                raise self._incomplete(last_words) from error
            raise RuntimeError(f"RoboTwin's process {cause}. Its last output:\n{last_words}") from error
        if reply.get("missing"):
            raise self._incomplete(reply["error"])
        if "error" in reply:
            raise RuntimeError(f"RoboTwin failed:\n{reply['error']}")
        yield reply

    def _receive(self) -> dict[str, Any]:
        if not self._connection.poll(_PATIENCE):
            raise TimeoutError
        reply = json.loads(self._connection.recv_bytes())
        reply["pictures"] = {
            camera: np.frombuffer(self._connection.recv_bytes(), np.uint8).reshape(shape)
            for camera, shape in reply["pictures"].items()
        }
        return reply

    def _incomplete(self, trace: str) -> InputError:
        return InputError(
            f"RoboTwin in {self._checkout.root} does not run ({trace.strip().rpartition('\n')[2]}). Finish "
            f"installing it, with its assets, and check that {PYTHON} is the python of its environment."
        )

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._log.close()
