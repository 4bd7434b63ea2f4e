"""MLflow's pages on the embedded store, served by this process on loopback."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable

from embodia.errors import InputError
from embodia.platform import mlflow_store, tracking

_HOST, _USUAL_PORT = "127.0.0.1", 5000


def serve(port: int | None, ready: Callable[[str], None]) -> None:
    """Until Ctrl-C. `ready` gets the address. Without `port`, any free one stands in for MLflow's usual."""
    with _listening(port) as listener:
        mlflow_store.open_store()
        tracking.catch_up()
        import uvicorn  # MLflow's server then guards against other sites' requests when it is imported
        from mlflow.server import constants

        os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = mlflow_store.embedded_uri()
        os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = mlflow_store.embedded_uri()
        os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = mlflow_store.artifacts_uri()
        os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
        from mlflow.server.fastapi_app import app

        # MLflow's start-up hooks serve its assistant, and one of them talks to Docker.
        config = uvicorn.Config(app, lifespan="off", log_level="error", timeout_graceful_shutdown=2)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        ready(f"http://{_HOST}:{listener.getsockname()[1]}")
        uvicorn.Server(config).run([listener])


def _listening(port: int | None) -> socket.socket:
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server((_HOST, _USUAL_PORT))
    try:
        return socket.create_server((_HOST, port or 0))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"Port {port} cannot be used ({cause}). Choose another with --port.") from error
