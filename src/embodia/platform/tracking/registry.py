"""MLflow's model registry. A version refers to a policy where it lies, and each identity has one."""

import re
from collections.abc import Mapping
from typing import Any

BEST = "best"


def model_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "-", text)


def register(client: Any, run_id: str, model: str, tags: Mapping[str, str], alias: str | None) -> str:
    """`tags` hold its `identity` and `location`. Repeated, it only updates them. Returns the version."""
    from mlflow import MlflowException

    identity = tags["identity"]
    if not client.search_registered_models(f"name = '{model}'"):
        client.create_registered_model(model)
    if found := client.search_model_versions(f"name = '{model}' and tag.identity = '{identity}'"):
        version = found[0]
        for key, value in tags.items() - version.tags.items():
            client.set_model_version_tag(model, version.version, key, value)
    else:
        try:
            version = client.create_model_version(model, tags["location"], run_id, dict(tags))
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            # A server refuses a path on a client's disk.
            version = client.create_model_version(model, f"runs:/{run_id}", run_id, dict(tags))
    if version.run_id != run_id:
        client.set_tag(run_id, f"policy.{identity}", f"models:/{model}/{version.version}")
    if alias:
        client.set_registered_model_alias(model, alias, version.version)
    return str(version.version)
