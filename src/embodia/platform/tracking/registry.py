"""This module registers policies in MLflow's model registry.

A version refers to a policy's files where they lie, and each identity of a policy has one version.
"""

import re
from collections.abc import Mapping
from typing import Any

BEST = "best"  # the alias of the version that an evaluation ranked first


def model_name(text: str) -> str:
    """Turn any text into the name of a registered model, with dashes for spaces and most punctuation."""
    return re.sub(r"[^\w.-]", "-", text)


def register(client: Any, run_id: str, model: str, tags: Mapping[str, str], alias: str | None) -> str:
    """Make a policy a version of `model`, and return that version's number.

    `tags` hold the policy's `identity` and `location`. If it has a version already, only its tags change.
    """
    identity = tags["identity"]
    if not client.search_registered_models(f"name = '{model}'"):
        client.create_registered_model(model)
    existing = client.search_model_versions(f"name = '{model}' and tag.identity = '{identity}'")
    if existing:
        version = existing[0]
        for key, value in tags.items() - version.tags.items():
            client.set_model_version_tag(model, version.version, key, value)
    else:
        version = _create_version(client, run_id, model, tags)
    if version.run_id != run_id:
        client.set_tag(run_id, f"policy.{identity}", f"models:/{model}/{version.version}")
    if alias:
        client.set_registered_model_alias(model, alias, version.version)
    return str(version.version)


def _create_version(client: Any, run_id: str, model: str, tags: Mapping[str, str]) -> Any:
    from mlflow import MlflowException

    try:
        return client.create_model_version(model, tags["location"], run_id, dict(tags))
    except MlflowException as error:
        if error.error_code != "INVALID_PARAMETER_VALUE":
            raise
        # A server refuses a path on a client's disk, so the run stands in as the source.
        return client.create_model_version(model, f"runs:/{run_id}", run_id, dict(tags))
