"""Who takes part in an evaluation: the policies as they are, a run as it trains, or recorded actions."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from embodia import checkpoints
from embodia.checkpoints import loading
from embodia.errors import InputError
from embodia.eval import eval_policy
from embodia.eval.eval_policy import EvalPolicy
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.platform import progress
from embodia.platform.config import settings
from embodia.platform.storage.files import Journal, location, read_stored
from embodia.platform.storage.output import BOOKKEEPING, StageRequest
from embodia.policies.remote.client import is_address

_SECONDS_BETWEEN_LOOKS = 5
_SECONDS_FOR_A_RUN_TO_APPEAR = 60
_REPLAY_RECIPE = "tiny"


def policies(
    names: Sequence[str], arena: ResolvedSuite, card: str | None, embodiment: str | None
) -> list[EvalPolicy]:
    found = {p.name: p for name in names for p in loading.resolve(name, card=card, embodiment=embodiment)}
    return [eval_policy.enter(policy, arena.embodiments) for policy in found.values()]


def watching(
    names: Sequence[str], arena: ResolvedSuite, card: str | None, embodiment: str | None
) -> Iterator[list[EvalPolicy]]:
    """All entrants so far, whenever there is a new one, until every run has its last checkpoint."""
    known: list[EvalPolicy] = []
    began = time.monotonic()
    entered = cache(lambda name, _written: policies([name], arena, card, embodiment))
    progress.say("Watching for checkpoints until training ends. Ctrl-C keeps what is scored.")
    while True:
        patient = time.monotonic() - began < _SECONDS_FOR_A_RUN_TO_APPEAR
        training = [name for name in names if not is_address(name) and _is_training(location(name), patient)]
        parts = [part for name in names for part in _parts(name, name in training)]
        field = list({entrant.name: entrant for part in parts for entrant in entered(*part)}.values())
        if [entrant.identity for entrant in field] != [entrant.identity for entrant in known]:
            yield (known := field)
        elif training:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if not training:
            return


def _parts(name: str, training: bool) -> list[tuple[str, float]]:
    """A run's checkpoints, each with the time of its manifest: a damaged one is written again."""
    folders = [] if is_address(name) else checkpoints.folders(location(name))
    if not (folders or training):
        return [(name, 0)]
    manifests = [folder / checkpoints.MANIFEST for folder in folders]
    return [(str(file.parent), file.stat().st_mtime if file.exists() else 0) for file in manifests]


def _is_training(run: Path, patient: bool) -> bool:
    """A run that was interrupted still is: it may be resumed."""
    if not run.exists():
        return patient
    from embodia.training.job import EVENTS

    job = run / BOOKKEEPING / "job.json"  # it comes first, but a copy of a run may lack hidden files
    if not ((run / EVENTS).exists() or (job.exists() and read_stored(job, StageRequest).stage == "train")):
        return patient and not any(entry.name != BOOKKEEPING for entry in run.iterdir())
    goals = [event["steps"] for event in Journal(run / EVENTS).unread() if "steps" in event]
    return not goals or all(
        checkpoints.Checkpoint.open(last).step < goals[-1] for last in checkpoints.folders(run)[-1:]
    )


def replays(
    data: str | Path, names: Sequence[str], arena: ResolvedSuite, card: str | None, embodiment: str | None
) -> list[EvalPolicy]:
    """Through each policy's adapter, or else through the one that training on the data set would make."""
    from embodia.datasets.dataset import Dataset
    from embodia.datasets.mix import split
    from embodia.eval import replay
    from embodia.training.recipe import Recipe

    dataset = Dataset(data)
    episodes = replay.episodes_of(dataset, arena.embodiments, arena.suite.episodes)
    field = []
    for name in names:
        if not isinstance(
            policy := loading.resolve(name, card=card, embodiment=embodiment)[-1], loading.StoredPolicy
        ):
            raise InputError(
                f"The adapter of {name} is inside its server. Give --replay a checkpoint, or none."
            )
        robots = tuple(policy.spec.robots[number] for number in policy.embodiments)
        spec = policy.spec.model_copy(update={"robots": robots})
        field.append(replay.enter(dataset, episodes, arena.embodiments, spec, policy.name))
    if field:
        return field
    recipe = settings.load("recipe", _REPLAY_RECIPE, Recipe)
    with tempfile.TemporaryDirectory() as scratch:
        windows = split(dataset, recipe.data, recipe.policy.window)[0]
        spec = recipe.policy.define(recipe.model, [windows], Path(scratch))
        return [replay.enter(dataset, episodes, arena.embodiments, spec, None)]
