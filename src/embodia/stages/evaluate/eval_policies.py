"""This module finds the policies of an evaluation: as they are, as a run trains, or as recorded actions."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from embodia import checkpoints
from embodia.checkpoints.policy_ref import PolicyRef
from embodia.checkpoints.resolve import local_path, resolve, resolve_stored
from embodia.eval.eval_policy import EvalPolicy
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.platform import progress
from embodia.platform.config import settings
from embodia.platform.storage.files import Journal, read_stored
from embodia.platform.storage.output import BOOKKEEPING, StageRequest
from embodia.policies import inference

_SECONDS_BETWEEN_LOOKS = 5
_SECONDS_FOR_A_RUN_TO_APPEAR = 60
_REPLAY_RECIPE = "tiny"


def resolve_all(
    wanted: Sequence[str | Path | PolicyRef],
    card: str | None,
    embodiment: str | None,
    overrides: Mapping[str, Any] | None,
) -> list[PolicyRef]:
    """Return each policy that the names stand for once. One that is already resolved is taken as it is."""
    found: dict[str, PolicyRef] = {}
    for one in wanted:
        if isinstance(one, str | Path):
            resolved = resolve(str(one), card=card, embodiment=embodiment, overrides=overrides)
        else:
            resolved = [one]
        found |= {policy.name: policy for policy in resolved}
    return list(found.values())


@dataclass(frozen=True)
class PolicyFinder:
    """The finder resolves names with one evaluation's options, and matches the policies to its suite."""

    suite: ResolvedSuite
    card: str | None = None
    embodiment: str | None = None
    overrides: Mapping[str, Any] | None = None

    def find(self, wanted: Sequence[str | Path | PolicyRef]) -> list[EvalPolicy]:
        """Return each policy once, matched to the suite's robots."""
        found = resolve_all(wanted, self.card, self.embodiment, self.overrides)
        return [EvalPolicy.of(policy, self.suite.embodiments, self.suite.options) for policy in found]

    def watch(self, names: Sequence[str]) -> Iterator[list[EvalPolicy]]:
        """Yield all policies so far whenever there is a new one, until every run has its last checkpoint."""
        known: list[EvalPolicy] = []
        began = time.monotonic()
        find_once = cache(lambda name, _written_at: self.find([name]))
        progress.say("Watching for checkpoints until training ends. Ctrl-C keeps what is scored.")
        while True:
            patient = time.monotonic() - began < _SECONDS_FOR_A_RUN_TO_APPEAR
            training = [name for name in names if _is_training(local_path(name), patient)]
            versions = [version for name in names for version in _versions(name, name in training)]
            policies = list({one.name: one for version in versions for one in find_once(*version)}.values())
            if [one.identity for one in policies] != [one.identity for one in known]:
                known = policies
                yield policies
            elif training:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            if not training:
                return

    def replays(self, data: str | Path, names: Sequence[str]) -> list[EvalPolicy]:
        """Send a data set's actions through each policy's transform, or the one that training would make."""
        from embodia.datasets.dataset import Dataset
        from embodia.datasets.mix import split
        from embodia.eval import replay
        from embodia.training.recipe import Recipe

        dataset = Dataset(data)
        simulated = self.suite.embodiments
        episodes = replay.choose_episodes(dataset, simulated, self.suite.suite.episodes, self.suite.options)
        policies = []
        for name in names:
            policy = resolve_stored(
                name, card=self.card, embodiment=self.embodiment, overrides=self.overrides
            )
            robots = tuple(policy.spec.robots[index] for index in policy.embodiments)
            spec = policy.spec.model_copy(update={"robots": robots})
            policies.append(replay.replay_policy(dataset, episodes, simulated, spec, policy.name))
        if policies:
            return policies
        recipe = settings.load("recipe", _REPLAY_RECIPE, Recipe)
        changed = inference.changed_values(recipe.policy, self.overrides or {})
        with tempfile.TemporaryDirectory() as scratch:
            windows = split(dataset, recipe.data, recipe.policy.window)[0]
            spec = inference.with_values(
                recipe.policy.define(recipe.model, [windows], Path(scratch)), changed
            )
            return [replay.replay_policy(dataset, episodes, simulated, spec, None)]


def _versions(name: str, training: bool) -> list[tuple[str, float]]:
    """List a run's checkpoints, each with the time of its manifest, as a damaged one is written again."""
    path = local_path(name)
    folders = checkpoints.folders(path) if path else []
    if not (folders or training):
        return [(name, 0)]
    manifests = [folder / checkpoints.MANIFEST for folder in folders]
    return [(str(file.parent), file.stat().st_mtime if file.exists() else 0) for file in manifests]


def _is_training(run: Path | None, patient: bool) -> bool:
    """Tell whether more checkpoints may come. A run that was interrupted counts, as it may be resumed."""
    if run is None:
        return False
    if not run.exists():
        return patient
    from embodia.training.job import EVENTS

    job = run / BOOKKEEPING / "job.json"  # it comes first, but a copy of a run may lack hidden files
    is_run = job.exists() and read_stored(job, StageRequest).stage in ("train", "reinforce")
    if not (is_run or (run / EVENTS).exists()):
        return patient and not any(entry.name != BOOKKEEPING for entry in run.iterdir())
    goals = [event["steps"] for event in Journal(run / EVENTS).unread() if "steps" in event]
    return not goals or all(
        checkpoints.Checkpoint.open(last).step < goals[-1] for last in checkpoints.folders(run)[-1:]
    )
