"""This module delivers the messages in a run's outbox to MLflow."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from embodia.errors import InputError
from embodia.platform import progress
from embodia.platform.redaction import public_address, redacted
from embodia.platform.storage.files import home
from embodia.platform.tracking import mlflow_store, registry
from embodia.platform.tracking.outbox import Outbox

# After one of these errors a retry cannot succeed, as when the run was deleted.
_PERMANENT_ERRORS = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST")
_NO_REGISTRY_ERRORS = ("PERMISSION_DENIED", "ENDPOINT_NOT_FOUND", "FEATURE_DISABLED")
_MAX_DATASET_NAME_LENGTH = 500
_MAX_CAUSE_LENGTH = 300


def outboxes() -> Path:
    """Return the folder of the outboxes for the current store. Another password gives the same folder."""
    store = public_address(mlflow_store.server() or "")
    return home() / "mlflow-outbox" / hashlib.sha256(store.encode()).hexdigest()[:16]


def open_outbox() -> Outbox:
    """Start an outbox whose messages go to the current store."""
    sender = _Sender()
    return Outbox(outboxes(), sender.deliver, sender.report_failure)


class _Sender:
    """A sender turns an outbox's messages into calls of MLflow's client. It warns the user at most once."""

    def __init__(self) -> None:
        self._store: tuple[Any, str] | None = None
        self._warned = False
        mlflow_store.import_mlflow()  # not in the outbox's thread, where it would race with other imports
        if not mlflow_store.server():
            with suppress(InputError):  # the first delivery reports it
                self._store = mlflow_store.open_store()

    def deliver(self, message: dict[str, Any], run_ids: dict[str, str]) -> None:
        """Send one message, and raise if it should be tried again. `run_ids` has MLflow's id of each run."""
        if self._store is None:
            self._store = mlflow_store.open_store()
        client, experiment = self._store
        try:
            if "name" in message:
                run_ids[message["run"]] = _create_run(client, experiment, message, run_ids)
            elif message["run"] in run_ids:
                _add_to_run(client, run_ids[message["run"]], message)
        except Exception as error:
            if not _is_permanent(error, message):
                raise
            self._warn_once(f"MLflow refused a record, which is left out: {_cause(error)}")

    def report_failure(self, error: Exception) -> None:
        """Tell the user that a delivery failed, and that its records are kept."""
        cause = error if isinstance(error, InputError) else f"MLflow failed: {_cause(error)}."
        self._warn_once(f"{cause}\nThe work goes on, and its records wait in {home()}.")

    def _warn_once(self, warning: str) -> None:
        if not self._warned:
            progress.say(f"warning: {warning}")
        self._warned = True


def _is_permanent(error: Exception, message: dict[str, Any]) -> bool:
    """Tell whether a message should be dropped after this error.

    A registry or an artifact store that we may not write to must not hold up the other messages.
    """
    from mlflow import MlflowException

    if not isinstance(error, MlflowException):
        return "file" in message
    if "model" in message and error.error_code in _NO_REGISTRY_ERRORS:
        return True
    return error.error_code in _PERMANENT_ERRORS


def _create_run(client: Any, experiment: str, message: dict[str, Any], run_ids: dict[str, str]) -> str:
    """Create a run and return its id. It goes to `experiment` if the message names none that can be used."""
    with suppress(KeyError, InputError):
        experiment = mlflow_store.experiment_id(client, message["experiment"])
    tags = dict(message["tags"])
    if message["parent"] in run_ids:
        tags["mlflow.parentRunId"] = run_ids[message["parent"]]
    return client.create_run(experiment, message["time"], tags, message["name"]).info.run_id


def _add_to_run(client: Any, run_id: str, message: dict[str, Any]) -> None:
    from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param

    match message:
        case {"parameters": parameters}:
            client.log_batch(run_id, params=[Param(key, value) for key, value in parameters.items()])
        case {"metrics": metrics, "time": timestamp}:
            client.log_batch(run_id, [Metric(key, value, timestamp, step) for key, value, step in metrics])
        case {"status": status, "time": timestamp}:
            client.set_terminated(run_id, status, timestamp)
        case {"file": file} if Path(file).exists():
            client.log_artifact(run_id, file)
        case {"dataset": {"location": location, "fingerprint": digest, **profile}, "context": context}:
            # MLflow keeps one source for each name and digest, so the name has to tell copies apart.
            name = location[-_MAX_DATASET_NAME_LENGTH:]
            source_type = location.partition("://")[0] if "://" in location else "local"
            source = json.dumps({"uri": location})
            dataset = Dataset(name, digest, source_type, source, profile=json.dumps(profile))
            client.log_inputs(run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", context)])])
        case {"model": model, "tags": tags, "alias": alias}:
            version = registry.register(client, run_id, model, tags, alias)
            headline = message.get("headline")
            if headline:
                link = f"[{model}, version {version}](#/models/{model}/versions/{version})"
                client.set_tag(run_id, "mlflow.note.content", f"{headline}: {link}")


def _cause(error: Exception) -> str:
    first_line = redacted(str(error)).partition("\n")[0]
    return first_line[:_MAX_CAUSE_LENGTH] or type(error).__name__
