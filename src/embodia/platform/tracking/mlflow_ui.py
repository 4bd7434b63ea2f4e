"""This module serves MLflow's web pages for the embedded store, from this process and on loopback."""

import json
import logging
import os
import signal
import warnings
from collections.abc import Callable
from pathlib import Path
from socketserver import BaseServer
from typing import Any
from urllib.parse import quote, urlencode

from embodia.platform import tracking
from embodia.platform.pages import HOST, listen
from embodia.platform.tracking import mlflow_store

_USUAL_PORT = 5000
_TRAINING_RUNS = {
    "workflowType": "machine_learning",
    "compareRunsMode": "CHART",
    "searchFilter": "params.recipe != ''",  # runs that version 0.1.0 recorded lack the tag `stage`
    "orderByKey": "attributes.`created`",  # under its usual name, this order folds runs into their pipelines
}
# A browser that has made no choice gets the GenAI view at its first click, and a chat panel over the curves.
_START_SCRIPT = """<script>
localStorage["mlflow.workflowType_v1"] ??= JSON.stringify("machine_learning");
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= JSON.stringify(true);
if (!location.hash) location.replace({start_page});
</script>"""


def serve(port: int | None, ready: Callable[[str], None]) -> None:
    """Serve the pages until Ctrl-C, and call `ready` with their URL once they can be opened."""
    with listen(port, _USUAL_PORT) as listener:
        _, experiment = mlflow_store.open_store()
        tracking.catch_up()
        from werkzeug.serving import make_server

        start_page = f"#/experiments/{experiment}/runs?{urlencode(_TRAINING_RUNS, quote_via=quote)}"
        server = make_server(HOST, 0, _web_app(start_page), threaded=True, fd=listener.fileno())
        for name in ("mlflow", "werkzeug"):  # they log every request, and files that a page only tries
            logging.getLogger(name).setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", module="mlflow")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        port = listener.getsockname()[1]
        ready(f"http://{HOST}:{port}/{start_page}")
        BaseServer.serve_forever(server)  # werkzeug's own swallows Ctrl-C


def _web_app(start_page: str) -> Any:
    """Return MLflow's web application, set up for the embedded store and to open on `start_page`.

    It lacks what `mlflow server` adds: job runners, and an assistant that looks for Docker and for LLMs.
    """
    from mlflow.server import app, constants, security

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = mlflow_store.embedded_uri()
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = mlflow_store.embedded_uri()
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = mlflow_store.artifacts_uri()
    os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_ENABLE_AI_GATEWAY="false")
    security.init_security_middleware(app)  # against requests that other sites make the browser send
    script = _START_SCRIPT.format(start_page=json.dumps(start_page))
    index = Path(app.static_folder or "", "index.html").read_text(encoding="utf-8")
    app.view_functions["serve"] = lambda: index.replace("</head>", f"{script}</head>")
    return app
