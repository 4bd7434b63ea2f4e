"""This script runs in a simulator's own Python, where it answers the calls of an `ExternalProcess`.

It loads a bridge: a file that defines `create(send, *arguments)`. Embodia calls the methods of the object
that `create` returns, by name and with keyword arguments. Each method returns a message, which is a dict of
JSON values and NumPy arrays. Before it returns, it may stream other messages by passing them to `send`.
It calls `sys.exit` with a message for what the user must mend. A bridge of several files is a package with
relative imports, and is named by its `__init__.py`.

Embodia is not installed in that Python. So this file and every bridge import nothing of Embodia's, and keep
to Python 3.10. Embodia's end imports the framing from here, so that both ends share one definition.
"""

import importlib.util
import json
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import numpy as np

Message = dict[str, Any]

_ARRAY_KEY = "__array__"
_BRIDGE_MODULE = "embodia_bridge"
_SECONDS_BETWEEN_PARENT_CHECKS = 1


def send_message(connection: Connection, message: Message) -> None:
    """Send a message as one frame of JSON, and then a frame of bytes for each array in it.

    Pickle would not do, because the two ends have different versions of Python and NumPy.
    """
    arrays = []

    def describe_array(value: Any) -> Message:
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
        arrays.append(value)
        return {_ARRAY_KEY: value.dtype.str, "shape": value.shape}

    connection.send_bytes(json.dumps(message, default=describe_array).encode())
    for array in arrays:
        connection.send_bytes(array.tobytes())


def receive_message(connection: Connection) -> Message:
    """Receive what `send_message` sent. Its arrays are read-only, which spares a copy of each picture."""

    def restore_array(value: Message) -> Any:
        if _ARRAY_KEY not in value:
            return value
        return np.frombuffer(connection.recv_bytes(), value[_ARRAY_KEY]).reshape(value["shape"])

    return json.loads(connection.recv_bytes(), object_hook=restore_array)


def _serve(connection: Connection, bridge: Any) -> None:
    """Answer calls until the connection ends. A call that raises is answered with its traceback."""
    while True:
        request = receive_message(connection)
        try:
            result = getattr(bridge, request["method"])(**request["arguments"])
            send_message(connection, {"result": result})
        except SystemExit as refusal:
            if not isinstance(refusal.code, str):
                raise
            send_message(connection, {"refusal": refusal.code})
        except Exception as error:
            is_missing = isinstance(error, FileNotFoundError | ImportError)
            send_message(connection, {"error": traceback.format_exc(), "missing": is_missing})


def _import_file(path: str) -> ModuleType:
    """Import a file without putting its folder on `sys.path`, where its neighbours could hide modules."""
    spec = importlib.util.spec_from_file_location(_BRIDGE_MODULE, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[_BRIDGE_MODULE] = module
    spec.loader.exec_module(module)
    return module


def _kill_own_group() -> None:
    """End this process and its children at once, because a renderer can hang on a normal exit."""
    os.killpg(0, signal.SIGKILL)


def _end_with_parent(parent_pid: int) -> None:
    """Wait until the parent is gone, and then end. A busy bridge would not notice the closed connection."""
    while os.getppid() == parent_pid:
        time.sleep(_SECONDS_BETWEEN_PARENT_CHECKS)
    _kill_own_group()


def main(descriptor: str, parent_pid: str, bridge_file: str, *arguments: str) -> None:
    """Create the bridge, and serve it on the inherited file descriptor for as long as the parent lives."""
    threading.Thread(target=_end_with_parent, args=(int(parent_pid),), daemon=True).start()
    del sys.path[0]  # this script's folder, whose files could hide the simulator's modules
    connection = Connection(int(descriptor))

    def send(message: Message) -> None:
        send_message(connection, {"streamed": message})

    bridge = _import_file(bridge_file).create(send, *arguments)
    try:
        _serve(connection, bridge)
    except (EOFError, ConnectionError):
        _kill_own_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
