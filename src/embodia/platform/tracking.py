"""MLflow: the server at MLFLOW_TRACKING_URI, or else a SQLite store under EMBODIA_HOME."""

import hashlib
import json
import logging
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from embodia.errors import InputError
from embodia.platform import progress
from embodia.platform.files import home
from embodia.platform.outbox import Outbox

EXPERIMENT = "embodia"
_LONGEST_PARAMETER = 6000
_METRICS_PER_BATCH, _PARAMETERS_PER_BATCH = 1000, 100
_HOPELESS = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST")  # a run was deleted, say

_enclosing: ContextVar["Run | None"] = ContextVar("enclosing_run", default=None)


@dataclass(frozen=True)
class Run:
    """All that it logs goes through an outbox, so a store that fails neither stops nor slows the work."""

    _outbox: Outbox
    _key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def id(self) -> str | None:
        """MLflow's, if the store has been reached."""
        self._outbox.flush()
        return self._outbox.notes.get(self._key)

    def log_metrics(self, points: Iterable[tuple[int, Mapping[str, float | None]]]) -> None:
        """Takes pairs of a step and its values."""
        metrics = [
            (re.sub(r"[^\w/-]", "-", name), float(value), step)  # MLflow refuses most punctuation
            for step, values in points
            for name, value in values.items()
            if value is not None
        ]
        for batch in batched(metrics, _METRICS_PER_BATCH):
            self._post(metrics=batch)

    def log_file(self, path: Path) -> None:
        copy = self._outbox.folder / uuid.uuid4().hex / path.name
        copy.parent.mkdir()
        copy.write_bytes(path.read_bytes())
        self._post(file=str(copy))

    def _post(self, **message: Any) -> None:
        self._outbox.post({"run": self._key, "time": int(time.time() * 1000), **message})


@contextmanager
def run(name: str, parameters: Mapping[str, Any]) -> Iterator[Run]:
    """An MLflow run, which becomes a child of the one that encloses it."""
    parent = _enclosing.get()
    current = Run(parent._outbox if parent else _Courier().outbox)
    current._post(name=name, parent=parent and parent._key)
    for batch in batched(flatten(parameters).items(), _PARAMETERS_PER_BATCH):
        current._post(parameters={key: _as_text(value) for key, value in batch})
    token, status = _enclosing.set(current), "FAILED"
    try:
        yield current
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        _enclosing.reset(token)
        current._post(status=status)
        if not parent and not current._outbox.close():
            progress.say(
                "MLflow has not got everything yet. The next command that reaches it sends the rest."
            )


class _Courier:
    def __init__(self) -> None:
        server = os.environ.get("MLFLOW_TRACKING_URI", "")
        _import_mlflow()  # not in the outbox's thread, where it would race with other imports
        self._store, self._warned = None if server else open_store(), False
        root = home() / "mlflow-outbox" / hashlib.sha256(server.encode()).hexdigest()[:16]
        self.outbox = Outbox(root, self._deliver, self._warn)

    def _deliver(self, message: dict[str, Any], ids: dict[str, str]) -> None:
        from mlflow import MlflowException
        from mlflow.entities import Metric, Param

        client, experiment = self._store = self._store or open_store()
        when, run_id = message["time"], ids.get(message["run"])
        try:
            if "name" in message:
                tags = {"mlflow.parentRunId": ids[message["parent"]]} if message["parent"] in ids else {}
                ids[message["run"]] = client.create_run(experiment, when, tags, message["name"]).info.run_id
            elif run_id is None:
                return
            elif "parameters" in message:
                client.log_batch(run_id, params=[Param(*item) for item in message["parameters"].items()])
            elif "metrics" in message:
                client.log_batch(
                    run_id, [Metric(key, value, when, step) for key, value, step in message["metrics"]]
                )
            elif "status" in message:
                client.set_terminated(run_id, message["status"], when)
            elif Path(message["file"]).exists():
                client.log_artifact(run_id, message["file"])
        except Exception as error:
            # Artifacts may lie in a store that we cannot write to, which must not hold up the rest.
            hopeless = (
                error.error_code in _HOPELESS if isinstance(error, MlflowException) else "file" in message
            )
            if not hopeless:
                raise
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            cause = "does not answer, or refuses us" if isinstance(error, InputError) else "failed"
            progress.say(f"MLflow {cause}. The work goes on, and its records wait in {home()}.")
        self._warned = True


def _import_mlflow() -> Any:
    # MLflow reads these on import.
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # by default it tries for four minutes
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    return mlflow


def open_store() -> tuple[Any, str]:
    """A client, and the id of our experiment."""
    mlflow, server = _import_mlflow(), os.environ.get("MLFLOW_TRACKING_URI")
    home().mkdir(parents=True, exist_ok=True)
    # Two first users would race in the embedded store's migrations.
    with nullcontext() if server else FileLock(home() / "mlflow.lock"):
        client = mlflow.MlflowClient(server or f"sqlite:///{quote(str(home() / 'mlflow.db'))}")
        try:
            experiment = client.get_experiment_by_name(EXPERIMENT)
        except mlflow.MlflowException as error:
            if not server:
                raise
            raise InputError(
                "The MLflow server at MLFLOW_TRACKING_URI does not answer, or refuses us. Start it, check "
                "your credentials, or unset the variable to record on this machine."
            ) from error
        if experiment:
            if experiment.lifecycle_stage == "deleted":
                client.restore_experiment(experiment.experiment_id)
            return client, experiment.experiment_id
        return client, client.create_experiment(
            EXPERIMENT, None if server else (home() / "artifacts").as_uri()
        )


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _as_text(value: Any) -> str:
    return (str(value) if isinstance(value, str | Path) else json.dumps(value, default=str))[
        :_LONGEST_PARAMETER
    ]
