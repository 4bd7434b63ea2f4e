"""This module opens MLflow's store.

That is the server at MLFLOW_TRACKING_URI, or else the embedded store, a SQLite file under EMBODIA_HOME.
"""

import logging
import os
import shlex
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from embodia.errors import InputError, NewerFormat
from embodia.platform.storage.files import home

_DEFAULT_EXPERIMENT = "embodia"
# Without this tag, MLflow's pages open on LLM traces.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
_DATABASE_TIMEOUT_SECONDS = 30


def server() -> str | None:
    """Return the server's address, which may hold a password, or None if the embedded store is used."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def experiment_name() -> str:
    """Return the experiment that new runs go to. Nothing that reads runs or models depends on it."""
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_EXPERIMENT


def database() -> Path:
    """Return the embedded store's SQLite file."""
    return home() / "mlflow.db"


def embedded_uri() -> str:
    """Return the embedded store's tracking URI."""
    return f"sqlite:///{quote(str(database()))}"


def artifacts_uri() -> str:
    """Return the URI of the folder that holds the embedded store's artifacts."""
    return (home() / "artifacts").as_uri()


def import_mlflow() -> Any:
    """Import and return MLflow, set up to send no telemetry, to print little and to fail quickly."""
    # MLflow reads these on import.
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # by default it tries for four minutes
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    return mlflow


def open_store() -> tuple[Any, str]:
    """Return an `MlflowClient` of the current store, and the id of the experiment for new runs."""
    mlflow = import_mlflow()
    address = server()
    return _open_server(mlflow, address) if address else _open_embedded(mlflow)


def _open_server(mlflow: Any, address: str) -> tuple[Any, str]:
    try:
        client = mlflow.MlflowClient(address)
        return client, experiment_id(client, experiment_name())
    except InputError:
        raise
    except Exception as error:  # it may be a database's address, with that driver's errors
        raise InputError(
            "The MLflow server at MLFLOW_TRACKING_URI does not answer, or refuses us. Start it, check "
            "your credentials, or unset the variable to record on this machine."
        ) from error


def _open_embedded(mlflow: Any) -> tuple[Any, str]:
    """Open the embedded store, and create it on first use."""
    home().mkdir(parents=True, exist_ok=True)
    with FileLock(home() / "mlflow.lock"):  # two first users would race in the store's migrations
        unfinished = home() / "mlflow.unfinished"
        if unfinished.exists():  # a process was killed while it created the store, which holds no runs yet
            database().unlink(missing_ok=True)
        if database().exists() and database().stat().st_size:
            _check_schema(Path(mlflow.__file__).parent, mlflow.__version__)
        else:
            unfinished.touch()
        client = mlflow.MlflowClient(embedded_uri())
        experiment = experiment_id(client, experiment_name())
        unfinished.unlink(missing_ok=True)
        return client, experiment


def experiment_id(client: Any, name: str) -> str:
    """Return an experiment's id. Create the experiment if it is missing, and restore it if it was deleted."""
    from mlflow import MlflowException

    try:
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            artifacts = None if server() else artifacts_uri()  # a server chooses its own place
            return client.create_experiment(name, artifacts, _EXPERIMENT_TAGS)
    except MlflowException as error:
        if error.error_code == "INVALID_PARAMETER_VALUE":
            raise InputError(
                f"MLflow refuses the experiment's name ({error.message}). "
                "Set MLFLOW_EXPERIMENT_NAME to another."
            ) from error
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        experiment = client.get_experiment_by_name(name)  # another command was quicker
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return experiment.experiment_id


def _check_schema(package: Path, version: str) -> None:
    """Refuse an embedded store whose schema is not that of the MLflow in the folder `package`.

    Left to itself, MLflow migrates some older stores without a copy, and calls a newer one out of date.
    """
    from alembic.script import ScriptDirectory

    path = database()
    try:
        with closing(sqlite3.connect(path, timeout=_DATABASE_TIMEOUT_SECONDS)) as connection:
            revisions = {row[0] for row in connection.execute("SELECT version_num FROM alembic_version")}
    except sqlite3.Error as error:
        raise InputError(
            f"{path} cannot be read as an MLflow store ({error}). Restore it, or move it away to start anew."
        ) from error
    migrations = ScriptDirectory(str(package / "store/db_migrations"))
    if revisions == set(migrations.get_heads()):
        return
    known_revisions = {script.revision for script in migrations.walk_revisions()}
    if not revisions <= known_revisions:
        raise NewerFormat(f"{path} was written by a newer MLflow than this one, {version}. Upgrade MLflow.")
    upgrade = shlex.join([sys.executable, "-m", "mlflow", "db", "upgrade", embedded_uri()])
    raise InputError(
        f"{path} was written by an older MLflow than this one, {version}. Keep a copy of it, then run: "
        f"MLFLOW_DISABLE_TELEMETRY=true {upgrade}"
    )
