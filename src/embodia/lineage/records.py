"""What the stages write down about their inputs, in their outputs and in MLflow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

from embodia.checkpoints.resolve import checkpoint_behind
from embodia.datasets.convert.ledger import Ledger
from embodia.datasets.dataset import Dataset
from embodia.errors import InputError
from embodia.platform import tracking
from embodia.platform.code import code_version
from embodia.platform.redaction import redacted
from embodia.policies.lineage import DataRecord, PolicyRecord, Training

if TYPE_CHECKING:
    from embodia.eval.eval_policy import EvalPolicy
    from embodia.training.recipe import Recipe

_SECONDS_BETWEEN_LOOKS = 30


def of_dataset(dataset: Dataset) -> DataRecord:
    return DataRecord(
        location=str(dataset.root),
        fingerprint=dataset.fingerprint,
        episodes=len(dataset.lengths),
        frames=int(dataset.lengths.sum()),
        sources=tuple(Ledger.read(dataset.root).sources),
        card=dataset.described,
    )


def of_training(
    name: str, recipe: "Recipe", datasets: Sequence[Dataset], run: Path, so_far: Training | None
) -> Training:
    """`so_far` is that of the checkpoint which the run goes on from."""
    return Training(
        run=str(run),
        recipe_name=name,
        recipe=redacted(recipe.model_dump(mode="json")),
        code=tuple(dict.fromkeys([*(so_far.code if so_far else ()), code_version()])),
        data=tuple(map(of_dataset, datasets)),
        parent=so_far.parent if so_far else _parent(recipe),
    )


def _parent(recipe: "Recipe") -> PolicyRecord | None:
    return None if recipe.model in recipe.policy.BUILT_IN_MODELS else checkpoint_behind(recipe.model)


def of_policy(entrant: "EvalPolicy") -> PolicyRecord:
    from embodia.checkpoints.policy_ref import StoredPolicy

    policy, common = entrant.policy, {"identity": entrant.identity, "step": entrant.step}
    if not isinstance(policy, StoredPolicy):
        kind, serves = "server" if policy else "replay", getattr(policy, "serves", None)
        return PolicyRecord.model_validate(
            common | {"kind": kind, "location": entrant.name, "serves": serves}
        )
    if policy.checkpoint:
        return policy.checkpoint.record
    about = {"base": policy.spec.base, "exported_from": checkpoint_behind(entrant.name)}
    return PolicyRecord.model_validate(common | about | {"kind": "model", "location": entrant.name})


def log_data(run: tracking.Run, data: Sequence[DataRecord], context: str) -> None:
    for record in {(one.location, one.fingerprint): one for one in data}.values():
        run.log_dataset(record.model_dump(mode="json", exclude={"card"}), context)


def version_tags(policy: PolicyRecord) -> dict[str, Any]:
    """What a model version says of its policy."""
    tags: dict[str, Any] = {"identity": policy.identity, "location": policy.location, "step": policy.step}
    if training := next((one.training for one in policy.ancestry() if one.training), None):
        tags |= {
            "recipe": training.recipe_name,
            "code": ", ".join(training.code),
            "datasets": ", ".join(f"{one.location} ({one.fingerprint})" for one in training.data),
            "sources": ", ".join(source for one in training.data for source in one.sources),
            "parent": training.parent and f"{training.parent.location} ({training.parent.identity})",
        }
    return {key: value for key, value in tags.items() if value not in (None, "")}


def register(
    run: tracking.Run, policy: PolicyRecord, more: Mapping[str, Any] | None = None, headline: str = ""
) -> None:
    """A checkpoint is a version of the model that has its recipe's name."""
    if policy.training:
        run.register(
            Path(policy.training.recipe_name).stem, version_tags(policy) | dict(more or {}), headline=headline
        )


@contextmanager
def registering(run: tracking.Run, folder: Path) -> Iterator[None]:
    """Registers a training run's checkpoints as they appear, and those that an earlier start left."""
    from embodia.checkpoints import resuming

    known, ended = set[str](), Event()

    def look() -> None:
        with suppress(OSError, InputError):  # training tells of those itself
            for checkpoint in resuming.readable(folder):
                if checkpoint.identity not in known:
                    register(run, checkpoint.record)
                    known.add(checkpoint.identity)

    def keep_looking() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            look()

    (thread := Thread(target=keep_looking, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        look()
