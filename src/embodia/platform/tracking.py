"""MLflow: the server at MLFLOW_TRACKING_URI, or else a SQLite store under EMBODIA_HOME."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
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

EXPERIMENT = "embodia"
_LONGEST_PARAMETER = 6000
_METRICS_PER_BATCH = 1000

_enclosing: ContextVar["Run | None"] = ContextVar("enclosing_run", default=None)


@dataclass
class Run:
    """Once it has begun, a store that fails never stops the work."""

    client: Any
    experiment: str
    id: str
    _unsent: list[Any] = field(default_factory=list)
    _warned: bool = False

    def log_metrics(self, points: Iterable[tuple[int, Mapping[str, float | None]]]) -> None:
        """Takes pairs of a step and its values. What cannot be sent now goes with the next call."""
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._unsent += [
            Metric(re.sub(r"[^\w/-]", "-", name), value, now, step)  # MLflow refuses most punctuation
            for step, values in points
            for name, value in values.items()
            if value is not None
        ]
        while self._unsent and self._tried(self.client.log_batch, metrics=self._unsent[:_METRICS_PER_BATCH]):
            del self._unsent[:_METRICS_PER_BATCH]

    def log_file(self, path: Path) -> None:
        self._tried(self.client.log_artifact, str(path))

    def end(self, status: str) -> None:
        self.log_metrics([])
        self._tried(self.client.set_terminated, status)

    def _tried(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> bool:
        try:
            call(self.id, *arguments, **options)
        except Exception as error:
            if not self._warned:
                progress.say(
                    f"MLflow failed ({type(error).__name__}). The work goes on, and its files have it all."
                )
            self._warned = True
            return False
        return True


@contextmanager
def run(name: str, parameters: Mapping[str, Any]) -> Iterator[Run]:
    """An MLflow run, which becomes a child of the one that encloses it."""
    parent = _enclosing.get()
    client, experiment = (parent.client, parent.experiment) if parent else open_store()
    tags = {"mlflow.parentRunId": parent.id} if parent else {}
    current = Run(client, experiment, client.create_run(experiment, run_name=name, tags=tags).info.run_id)
    from mlflow.entities import Param

    for batch in batched(flatten(parameters).items(), 100):
        client.log_batch(current.id, params=[Param(key, _as_text(value)) for key, value in batch])
    token, status = _enclosing.set(current), "FAILED"
    try:
        yield current
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        _enclosing.reset(token)
        current.end(status)


def open_store() -> tuple[Any, str]:
    """A client, and the id of our experiment."""
    # MLflow reads these on import.
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # by default it tries for four minutes
    from mlflow import MlflowClient, MlflowException

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    server = os.environ.get("MLFLOW_TRACKING_URI")
    home().mkdir(parents=True, exist_ok=True)
    with FileLock(home() / "mlflow.lock"):  # two first users would race in the store's migrations
        client = MlflowClient(server or f"sqlite:///{quote(str(home() / 'mlflow.db'))}")
        try:
            experiment = client.get_experiment_by_name(EXPERIMENT)
        except MlflowException as error:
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
