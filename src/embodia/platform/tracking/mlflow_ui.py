"""MLflow's pages on the embedded store, served by this process on loopback."""

import contextlib
import logging
import os
import signal
import socket
import warnings
from collections.abc import Callable
from socketserver import BaseServer
from typing import Any

from embodia.errors import InputError
from embodia.platform import tracking
from embodia.platform.tracking import mlflow_store

_HOST, _USUAL_PORT = "127.0.0.1", 5000


def serve(port: int | None, ready: Callable[[str], None]) -> None:
    """Until Ctrl-C. `ready` gets the address. Without `port`, any free one stands in for MLflow's usual."""
    with _listening(port) as listener:
        experiment = mlflow_store.open_store()[1]
        tracking.catch_up()
        from werkzeug.serving import make_server

        server = make_server(_HOST, 0, _pages(), threaded=True, fd=listener.fileno())
        for name in ("mlflow", "werkzeug"):  # they tell of every request, and of files that a page only tries
            logging.getLogger(name).setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", module="mlflow")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        port = listener.getsockname()[1]
        ready(f"http://{_HOST}:{port}/#/experiments/{experiment}/runs?workflowType=machine_learning")
        BaseServer.serve_forever(server)  # werkzeug's own swallows Ctrl-C


def _pages() -> Any:
    """Without what `mlflow server` adds: job runners, and an assistant that looks for Docker and for LLMs."""
    from mlflow.server import app, constants, security

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = mlflow_store.embedded_uri()
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = mlflow_store.embedded_uri()
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = mlflow_store.artifacts_uri()
    os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_ENABLE_AI_GATEWAY="false")
    security.init_security_middleware(app)  # against requests that other sites make the browser send
    return app


def _listening(port: int | None) -> socket.socket:
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server((_HOST, _USUAL_PORT))
    try:
        return socket.create_server((_HOST, port or 0))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"Port {port} cannot be used ({cause}). Choose another with --port.") from error
