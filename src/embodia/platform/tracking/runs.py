"""This module logs MLflow runs, with their parameters, metrics, files, data sets and model versions.

Each call only posts a message to an outbox on disk. The module `delivery` hands those messages to MLflow.
"""

import json
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

from embodia.platform import progress
from embodia.platform.code import code_version, commit_in
from embodia.platform.config.dotted import flatten
from embodia.platform.redaction import redacted
from embodia.platform.tracking import mlflow_store, registry
from embodia.platform.tracking.delivery import open_outbox
from embodia.platform.tracking.outbox import Outbox

# These keep each request within MLflow's limits.
_MAX_VALUE_LENGTH = 5000
_METRICS_PER_BATCH = 1000
_PARAMETERS_PER_BATCH = 100

_enclosing: ContextVar["Run | None"] = ContextVar("enclosing_run", default=None)


@dataclass(frozen=True)
class Run:
    """A run logs to MLflow through an outbox, so a store that fails neither stops nor slows the work."""

    _outbox: Outbox
    _name: str = ""
    # Messages name their run by this key, as MLflow gives it an id only when the first is delivered.
    _key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def id(self) -> str | None:
        """MLflow's id of the run, or None if the store was not reached. Reading it flushes the outbox."""
        self._outbox.flush()
        return self._outbox.notes.get(self._key)

    def log_metrics(self, points: Iterable[tuple[int, Mapping[str, float | None]]]) -> None:
        """Log pairs of a step and its metrics by name. A value of None is left out."""
        metrics = []
        for step, values in points:
            for name, value in values.items():
                if value is not None:
                    safe_name = re.sub(r"[^\w/-]", "-", name)  # MLflow refuses most punctuation
                    metrics.append((safe_name, float(value), step))
        for batch in batched(metrics, _METRICS_PER_BATCH):
            self._post(metrics=batch)

    def log_file(self, path: Path) -> None:
        """Log a file as an artifact. The outbox keeps a copy, so the file may change before it is sent."""
        copy = self._outbox.folder / uuid.uuid4().hex / path.name
        copy.parent.mkdir()
        copy.write_bytes(path.read_bytes())
        self._post(file=str(copy))

    def log_dataset(self, dataset: Mapping[str, Any], context: str) -> None:
        """Log a data set by reference, with a `context` such as "training".

        `dataset` holds the `location` and the `fingerprint`. Its other keys become MLflow's profile.
        """
        self._post(dataset=redacted(dict(dataset)), context=context)

    def register(
        self, model: str, tags: Mapping[str, Any], alias: str | None = None, headline: str = ""
    ) -> None:
        """Make the policy with the `identity` and `location` in `tags` a version of `model`, once.

        A `headline` becomes this run's description, with a link to that version.
        """
        self._post(model=registry.model_name(model), tags=_as_texts(tags), alias=alias, headline=headline)

    def _post(self, **message: Any) -> None:
        milliseconds = int(time.time() * 1000)
        self._outbox.post({"run": self._key, "time": milliseconds, **message})


@contextmanager
def run(stage: str, parameters: Mapping[str, Any], folder: Path | None = None) -> Iterator[Run]:
    """Log an MLflow run for the length of the block. It becomes a child of any run that encloses it.

    The run has the name of its `folder`, or else that of its `stage`, which is also a tag.
    """
    parent = _enclosing.get()
    name = folder.name if folder else stage
    if folder and parent:  # every pipeline has a folder called "train"
        name = f"{parent._name}/{name}"
    current = _start(name, stage, parameters, parent)
    token = _enclosing.set(current)
    status = "FAILED"
    try:
        yield current
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        _enclosing.reset(token)
        current._post(status=status)
        if parent is None:
            all_delivered = current._outbox.close()
            if not all_delivered:
                progress.say(
                    "MLflow has not got everything yet. The next command that reaches it sends the rest."
                )


def catch_up() -> None:
    """Send the records that earlier commands could not."""
    placeholder = Run(open_outbox())
    placeholder._post()  # this empty message queues behind those records, so closing waits for them
    placeholder._outbox.close()


def _start(name: str, stage: str, parameters: Mapping[str, Any], parent: Run | None) -> Run:
    """Post a new run and its parameters. A child shares its parent's outbox."""
    code = code_version()
    started = Run(parent._outbox if parent else open_outbox(), name)
    tags = {
        "stage": stage,
        "code": code,
        "mlflow.source.name": "embodia",
        "mlflow.source.git.commit": commit_in(code),
    }
    experiment = mlflow_store.experiment_name()  # a later command, with another, may deliver this run
    parent_key = parent._key if parent else None
    started._post(name=name, experiment=experiment, parent=parent_key, tags=_as_texts(tags))
    texts = _as_texts(flatten(parameters))
    for batch in batched(texts.items(), _PARAMETERS_PER_BATCH):
        started._post(parameters=dict(batch))
    return started


def _as_texts(values: Mapping[str, Any]) -> dict[str, str]:
    """Turn values into parameters or tags that MLflow accepts: short texts without secrets, by plain keys."""
    plain = redacted(json.loads(json.dumps(dict(values), default=str)))
    texts = {}
    for key, value in plain.items():
        safe_key = re.sub(r"[^\w ./-]", "-", key)
        text = value if isinstance(value, str) else json.dumps(value)
        texts[safe_key] = text[:_MAX_VALUE_LENGTH]
    return texts
