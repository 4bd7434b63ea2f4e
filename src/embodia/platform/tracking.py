"""MLflow: the server at MLFLOW_TRACKING_URI, or else a SQLite store under EMBODIA_HOME."""

import json
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from embodia.platform.files import home

EXPERIMENT = "embodia"
_LONGEST_PARAMETER = 6000

_enclosing: ContextVar["Run | None"] = ContextVar("enclosing_run", default=None)


@dataclass(frozen=True)
class Run:
    client: Any
    experiment: str
    id: str

    def log_metrics(self, points: Iterable[tuple[int, Mapping[str, float]]]) -> None:
        """Takes pairs of a step and its values."""
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = (
            Metric(re.sub(r"[^\w/-]", "-", name), value, now, step)  # MLflow refuses most punctuation
            for step, values in points
            for name, value in values.items()
        )
        for batch in batched(metrics, 1000):
            self.client.log_batch(self.id, metrics=list(batch))

    def log_file(self, path: Path) -> None:
        self.client.log_artifact(self.id, str(path))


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
        client.set_terminated(current.id, status)


def open_store() -> tuple[Any, str]:
    """A client, and the id of our experiment."""
    # MLflow reads these on import.
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    server = os.environ.get("MLFLOW_TRACKING_URI")
    home().mkdir(parents=True, exist_ok=True)
    with FileLock(home() / "mlflow.lock"):  # two first users would race in the store's migrations
        client = MlflowClient(server or f"sqlite:///{quote(str(home() / 'mlflow.db'))}")
        if experiment := client.get_experiment_by_name(EXPERIMENT):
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
