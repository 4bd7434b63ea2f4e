"""This module serves MLflow's web pages for the embedded store, from this process and on loopback."""

import logging
import os
import signal
import warnings
from collections.abc import Callable
from socketserver import BaseServer
from typing import Any

from embodia.platform import tracking
from embodia.platform.pages import HOST, listen
from embodia.platform.tracking import mlflow_store

_USUAL_PORT = 5000


def serve(port: int | None, ready: Callable[[str], None]) -> None:
    """Serve the pages until Ctrl-C, and call `ready` with their URL once they can be opened."""
    with listen(port, _USUAL_PORT) as listener:
        _, experiment = mlflow_store.open_store()
        tracking.catch_up()
        from werkzeug.serving import make_server

        server = make_server(HOST, 0, _web_app(), threaded=True, fd=listener.fileno())
        for name in ("mlflow", "werkzeug"):  # they log every request, and files that a page only tries
            logging.getLogger(name).setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", module="mlflow")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        port = listener.getsockname()[1]
        ready(f"http://{HOST}:{port}/#/experiments/{experiment}/runs?workflowType=machine_learning")
        BaseServer.serve_forever(server)  # werkzeug's own swallows Ctrl-C


def _web_app() -> Any:
    """Return MLflow's web application, set up for the embedded store.

    It lacks what `mlflow server` adds: job runners, and an assistant that looks for Docker and for LLMs.
    """
    from mlflow.server import app, constants, security

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = mlflow_store.embedded_uri()
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = mlflow_store.embedded_uri()
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = mlflow_store.artifacts_uri()
    os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_ENABLE_AI_GATEWAY="false")
    security.init_security_middleware(app)  # against requests that other sites make the browser send
    return app
