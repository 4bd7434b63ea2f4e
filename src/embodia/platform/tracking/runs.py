"""MLflow runs: their parameters, metrics, files, data sets and model versions."""

import hashlib
import json
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

from embodia.errors import InputError
from embodia.platform import progress
from embodia.platform.code import code_version, commit_in
from embodia.platform.config.dotted import flatten
from embodia.platform.redaction import public_address, redacted
from embodia.platform.storage.files import home
from embodia.platform.tracking import mlflow_store, registry
from embodia.platform.tracking.mlflow_store import open_store
from embodia.platform.tracking.outbox import Outbox

_LONGEST_VALUE = 5000
_METRICS_PER_BATCH, _PARAMETERS_PER_BATCH = 1000, 100
_HOPELESS = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST")  # a run was deleted, say
_NO_REGISTRY = ("PERMISSION_DENIED", "ENDPOINT_NOT_FOUND", "FEATURE_DISABLED")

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

    def log_dataset(self, about: Mapping[str, Any], context: str) -> None:
        """By reference. `about` has its `location` and `fingerprint`, and the rest is its profile."""
        self._post(dataset=redacted(dict(about)), context=context)

    def register(
        self, model: str, tags: Mapping[str, Any], alias: str | None = None, headline: str = ""
    ) -> None:
        """Makes the policy with the `identity` and `location` in `tags` a version of `model`, once.

        A `headline` becomes this run's description, with a link to that version.
        """
        self._post(model=registry.model_name(model), tags=_as_texts(tags), alias=alias, headline=headline)

    def _post(self, **message: Any) -> None:
        self._outbox.post({"run": self._key, "time": int(time.time() * 1000), **message})


@contextmanager
def run(name: str, parameters: Mapping[str, Any]) -> Iterator[Run]:
    """An MLflow run, which becomes a child of the one that encloses it."""
    parent, code = _enclosing.get(), code_version()
    current = Run(parent._outbox if parent else _Courier().outbox)
    tags = {"code": code, "mlflow.source.name": "embodia", "mlflow.source.git.commit": commit_in(code)}
    experiment = mlflow_store.experiment_name()  # a later command, with another, may deliver this run
    current._post(name=name, experiment=experiment, parent=parent and parent._key, tags=_as_texts(tags))
    for batch in batched(_as_texts(flatten(parameters)).items(), _PARAMETERS_PER_BATCH):
        current._post(parameters=dict(batch))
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


def catch_up() -> None:
    """Sends what earlier commands could not."""
    nothing = Run(_Courier().outbox)
    nothing._post()  # it waits its turn behind them
    nothing._outbox.close()


def outboxes() -> Path:
    """One folder for each store, whatever the password."""
    store = public_address(mlflow_store.server() or "")
    return home() / "mlflow-outbox" / hashlib.sha256(store.encode()).hexdigest()[:16]


class _Courier:
    def __init__(self) -> None:
        self._store, self._warned = None, False
        mlflow_store.import_mlflow()  # not in the outbox's thread, where it would race with other imports
        if not mlflow_store.server():
            with suppress(InputError):  # the first delivery tells it
                self._store = open_store()
        self.outbox = Outbox(outboxes(), self._deliver, self._warn)

    def _deliver(self, message: dict[str, Any], ids: dict[str, str]) -> None:
        from mlflow import MlflowException

        client, experiment = self._store = self._store or open_store()
        try:
            if "name" in message:
                with suppress(KeyError, InputError):  # an older or misnamed run goes to our own experiment
                    experiment = mlflow_store.experiment_id(client, message["experiment"])
                parent = {"mlflow.parentRunId": ids[message["parent"]]} if message["parent"] in ids else {}
                made = client.create_run(
                    experiment, message["time"], message["tags"] | parent, message["name"]
                )
                ids[message["run"]] = made.info.run_id
            elif message["run"] in ids:
                _add_to_run(client, ids[message["run"]], message)
        except Exception as error:
            # A registry or an artifact store that we may not write to must not hold up the rest.
            codes = _HOPELESS + _NO_REGISTRY * ("model" in message)
            if not (error.error_code in codes if isinstance(error, MlflowException) else "file" in message):
                raise
            self._say(f"MLflow refused a record, which is left out: {_cause(error)}")

    def _warn(self, error: Exception) -> None:
        cause = error if isinstance(error, InputError) else f"MLflow failed: {_cause(error)}."
        self._say(f"{cause}\nThe work goes on, and its records wait in {home()}.")

    def _say(self, warning: str) -> None:
        if not self._warned:
            progress.say(f"warning: {warning}")
        self._warned = True


def _add_to_run(client: Any, run_id: str, message: dict[str, Any]) -> None:
    from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param

    match message:
        case {"parameters": parameters}:
            client.log_batch(run_id, params=[Param(*item) for item in parameters.items()])
        case {"metrics": metrics, "time": when}:
            client.log_batch(run_id, [Metric(key, value, when, step) for key, value, step in metrics])
        case {"status": status, "time": when}:
            client.set_terminated(run_id, status, when)
        case {"file": file} if Path(file).exists():
            client.log_artifact(run_id, file)
        case {"dataset": {"location": location, "fingerprint": digest, **profile}, "context": context}:
            # MLflow keeps one source for each name and digest, so the name has to tell copies apart.
            kind, source = "s3" if "://" in location else "local", json.dumps({"uri": location})
            dataset = Dataset(location[-500:], digest, kind, source, profile=json.dumps(profile))
            client.log_inputs(run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", context)])])
        case {"model": model, "tags": tags, "alias": alias}:
            version = registry.register(client, run_id, model, tags, alias)
            if headline := message.get("headline"):
                link = f"[{model}, version {version}](#/models/{model}/versions/{version})"
                client.set_tag(run_id, "mlflow.note.content", f"{headline}: {link}")


def _cause(error: Exception) -> str:
    return redacted(str(error)).partition("\n")[0][:300] or type(error).__name__


def _as_texts(values: Mapping[str, Any]) -> dict[str, str]:
    plain = redacted(json.loads(json.dumps(dict(values), default=str)))
    return {
        re.sub(r"[^\w ./-]", "-", key): (value if isinstance(value, str) else json.dumps(value))[
            :_LONGEST_VALUE
        ]
        for key, value in plain.items()
    }
