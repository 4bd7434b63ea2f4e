"""MLflow's store: the server at MLFLOW_TRACKING_URI, or else a SQLite file under EMBODIA_HOME."""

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
_SHOWN_AS_TRAINING = {"mlflow.experimentKind": "custom_model_development"}  # or its pages open on LLM traces


def server() -> str | None:
    """Its address may hold a password."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def experiment_name() -> str:
    """New runs go to this experiment. Nothing that reads runs or models depends on it."""
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_EXPERIMENT


def database() -> Path:
    return home() / "mlflow.db"


def embedded_uri() -> str:
    return f"sqlite:///{quote(str(database()))}"


def artifacts_uri() -> str:
    return (home() / "artifacts").as_uri()


def import_mlflow() -> Any:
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
    mlflow = import_mlflow()
    if address := server():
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
    home().mkdir(parents=True, exist_ok=True)
    with FileLock(home() / "mlflow.lock"):  # two first users would race in the store's migrations
        if (unfinished := home() / "mlflow.unfinished").exists():  # a kill while it was made; it is empty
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
    """The experiment is created if it is missing, and restored if it was deleted."""
    from mlflow import MlflowException

    try:
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            return client.create_experiment(name, None if server() else artifacts_uri(), _SHOWN_AS_TRAINING)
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
    """Left to itself, MLflow migrates some older stores without a copy, and calls a newer one out of date."""
    from alembic.script import ScriptDirectory

    path = database()
    try:
        with closing(sqlite3.connect(path, timeout=30)) as connection:
            found = {row[0] for row in connection.execute("SELECT version_num FROM alembic_version")}
    except sqlite3.Error as error:
        raise InputError(
            f"{path} cannot be read as an MLflow store ({error}). Restore it, or move it away to start anew."
        ) from error
    migrations = ScriptDirectory(str(package / "store/db_migrations"))
    if found == set(migrations.get_heads()):
        return
    if not found <= {script.revision for script in migrations.walk_revisions()}:
        raise NewerFormat(f"{path} was written by a newer MLflow than this one, {version}. Upgrade MLflow.")
    upgrade = shlex.join([sys.executable, "-m", "mlflow", "db", "upgrade", embedded_uri()])
    raise InputError(
        f"{path} was written by an older MLflow than this one, {version}. Keep a copy of it, then run: "
        f"MLFLOW_DISABLE_TELEMETRY=true {upgrade}"
    )
