"""MLflow's model registry. A version refers to a policy where it lies."""

import re
from collections.abc import Callable, Mapping

from embodia.platform import progress, tracking

BEST = "best"


def mark_best(
    model: str, location: str, identity: str, run: Callable[[], str | None], tags: Mapping[str, str]
) -> None:
    """Gives the policy the alias `best` among the versions of `model`. `run` opens the MLflow run."""
    name = re.sub(r"[^\w.-]", "-", model)
    try:
        client, _ = tracking.open_store()
        from mlflow import MlflowException  # only now that its switches are set

        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name)
        versions = client.search_model_versions(f"name = '{name}'")
        version = next((known for known in versions if known.tags.get("identity") == identity), None)
        if version is None:
            run_id = run()
            about = {"run_id": run_id, "tags": {"identity": identity, "location": location}}
            try:
                version = client.create_model_version(name, location, **about)
            except MlflowException:  # a server refuses a path on a client's disk
                version = client.create_model_version(name, f"runs:/{run_id}/results.json", **about)
        for key, value in tags.items():
            client.set_model_version_tag(name, version.version, key, value)
        client.set_registered_model_alias(name, BEST, version.version)
    except Exception as error:  # the results are stored, whatever happens to the registry
        progress.say(
            f"MLflow did not register the winner ({type(error).__name__}). Repeat the command later."
        )
        return
    progress.say(f"In MLflow's model registry, {name}@{BEST} is {location}")
