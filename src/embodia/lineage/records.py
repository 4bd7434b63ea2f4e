"""This module builds the records that stages keep of their inputs, in their outputs and in MLflow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

from embodia.checkpoints.resolve import checkpoint_behind
from embodia.datasets.convert.ledger import Ledger
from embodia.datasets.dataset import Dataset
from embodia.datasets.held_out import Split
from embodia.errors import InputError
from embodia.lineage import splits
from embodia.platform import tracking
from embodia.platform.code import code_version
from embodia.platform.redaction import redacted
from embodia.policies.lineage import DataRecord, PolicyRecord, Training
from embodia.policies.profile import Profile

if TYPE_CHECKING:
    from embodia.eval.eval_policy import EvalPolicy
    from embodia.training.recipe import Recipe

_POLL_SECONDS = 30  # between two looks for new checkpoints


def of_dataset(dataset: Dataset, split: Split | None = None, profile: Profile | None = None) -> DataRecord:
    """Return the record of a data set and its sources, with a training run's `split` and `profile`."""
    return DataRecord(
        location=str(dataset.root),
        fingerprint=dataset.fingerprint,
        episodes=len(dataset.lengths),
        frames=int(dataset.lengths.sum()),
        sources=tuple(Ledger.read(dataset.root).sources),
        card=dataset.described,
        edits=dataset.edits.digest,
        held_out=split.held_out if split else None,
        checksums=splits.checksums_to_record(dataset) if split else None,
        embodiment=dataset.embodiment,
        profile=profile,
    )


def of_training(
    name: str, recipe: "Recipe", data: Sequence[DataRecord], run: Path, so_far: Training | None
) -> Training:
    """Return the record of a training run. `so_far` is that of the checkpoint which it resumes from."""
    earlier_code = so_far.code if so_far else ()
    return Training(
        run=str(run),
        recipe_name=name,
        recipe=redacted(recipe.model_dump(mode="json")),
        code=tuple(dict.fromkeys([*earlier_code, code_version()])),
        data=tuple(data),
        parent=so_far.parent if so_far else checkpoint_behind(recipe.model),
    )


def of_policy(evaluated: "EvalPolicy") -> PolicyRecord:
    """Return the record of an evaluated policy: a checkpoint, another model, a server or a replay."""
    from embodia.checkpoints.policy_ref import StoredPolicy

    policy = evaluated.policy
    if isinstance(policy, StoredPolicy) and policy.checkpoint:
        return policy.checkpoint.record
    fields: dict[str, Any] = {
        "location": evaluated.name,
        "identity": evaluated.identity,
        "step": evaluated.step,
    }
    if isinstance(policy, StoredPolicy):
        fields["kind"] = "model"
        fields["base"] = policy.spec.base
        fields["exported_from"] = checkpoint_behind(evaluated.name)
    else:
        fields["kind"] = "server" if policy else "replay"
        fields["serves"] = getattr(policy, "serves", None)
    return PolicyRecord.model_validate(fields)


def log_data(run: tracking.Run, data: Sequence[DataRecord], context: str) -> None:
    """Log each distinct data set as an input of an MLflow run. `context` says what it was used for."""
    distinct = {(record.location, record.fingerprint): record for record in data}
    for record in distinct.values():
        run.log_dataset(record.summary() | {"held_out": len(record.held_out or ())}, context)


def version_tags(policy: PolicyRecord) -> dict[str, Any]:
    """Return the tags that describe a policy as a model version in MLflow's registry."""
    tags: dict[str, Any] = {"identity": policy.identity, "location": policy.location, "step": policy.step}
    trainings = policy.trainings()
    if trainings:
        training = trainings[0]
        tags["recipe"] = training.recipe_name
        tags["code"] = ", ".join(training.code)
        tags["datasets"] = ", ".join(f"{data.location} ({data.fingerprint})" for data in training.data)
        tags["sources"] = ", ".join(source for data in training.data for source in data.sources)
        tags["suite"] = training.suite_name
        if training.parent:
            tags["parent"] = f"{training.parent.location} ({training.parent.identity})"
    return {key: value for key, value in tags.items() if value not in (None, "")}


def register(
    run: tracking.Run, policy: PolicyRecord, extra_tags: Mapping[str, Any] | None = None, headline: str = ""
) -> None:
    """Register a checkpoint as a version of the model that has its recipe's name. Other policies are not."""
    if policy.training:
        model_name = Path(policy.training.recipe_name).stem
        run.register(model_name, version_tags(policy) | dict(extra_tags or {}), headline=headline)


@contextmanager
def registering(run: tracking.Run, folder: Path) -> Iterator[None]:
    """Register a training run's checkpoints as they appear, and also those that an earlier start left."""
    from embodia.checkpoints import resuming

    registered: set[str] = set()
    ended = Event()

    def register_new() -> None:
        with suppress(OSError, InputError):  # training reports those itself
            for checkpoint in resuming.readable(folder):
                if checkpoint.identity not in registered:
                    register(run, checkpoint.record)
                    registered.add(checkpoint.identity)

    def poll() -> None:
        while not ended.wait(_POLL_SECONDS):
            register_new()

    thread = Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        register_new()
