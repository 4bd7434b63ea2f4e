"""This module evaluates the runs of a job that has no suite, on the held-out episodes of its data sets."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from embodia.datasets.held_out import split_for
from embodia.errors import InputError
from embodia.eval import results
from embodia.eval.error_verdict import ErrorScore, ErrorVerdict
from embodia.pipeline import evaluation, reuse
from embodia.pipeline.data import PreparedDataset
from embodia.pipeline.schema import Data, HeldOutKeys
from embodia.pipeline.stages import StageRunner
from embodia.pipeline.sweep import Variant, stage_name
from embodia.pipeline.training import Run
from embodia.platform.config import settings
from embodia.platform.storage.files import read_stored
from embodia.platform.storage.output import claim
from embodia.policies import inference
from embodia.stages.evaluate import EvaluateOnData

_FORMAT = ErrorVerdict.model_fields["version"].default
# These keys of a data set change how much of it is used. Any other may change what a policy sees or does.
_KEYS_OF_AMOUNT = {"limit", "episodes", "weight"}


def check(variant: Variant) -> None:
    """Refuse the mistakes under `eval.set` before any training."""
    policy_overrides, _ = _eval_settings(variant)
    with variant.keys.blaming("eval.set"):
        inference.changed_values(variant.recipe.policy, policy_overrides)


def _eval_settings(variant: Variant) -> tuple[dict[str, Any], HeldOutKeys]:
    """Return the inference settings under `eval.set`, and its other keys."""
    given = variant.keys.under("eval.set")
    policy_overrides, others = inference.split_overrides(given)
    keys = settings.validate({}, others, HeldOutKeys, lambda words: given.place(".".join(map(str, words))))
    return policy_overrides, keys


def evaluate(runner: StageRunner, runs: Sequence[Run]) -> dict[str, list[ErrorScore]] | None:
    """Score every checkpoint on each data set. Returns the scores by data set, or None while any are to come.

    Runs whose data sets were made in different ways, as with two cards, are each scored on their own.
    """
    names = list(runs[0].data)
    scores: dict[str, list[ErrorScore]] = {}
    is_complete = True
    for name in names:
        prefixes = [f"data.{name}.{key}" for key in Data.model_fields if key not in _KEYS_OF_AMOUNT]
        groups = defaultdict(list)
        for run in runs:
            if not run.failure:
                groups[run.variant.label(*prefixes)].append(run)
        scores[name] = []
        for label, group in groups.items():
            title = stage_name("eval", name if len(names) > 1 else "", label)
            own_scores = _evaluate_group(runner, title, name, group, runs)
            is_complete &= own_scores is not None
            scores[name] += own_scores or []
    return scores if is_complete else None


def _evaluate_group(
    runner: StageRunner, title: str, name: str, group: Sequence[Run], runs: Sequence[Run]
) -> list[ErrorScore] | None:
    """Run one eval stage. There is none, and there are no scores, if the runs share no held-out episode."""
    is_trained = all(run.checkpoints for run in group)
    if not is_trained and not all(_may_hold_out(run, run.data[name]) for run in group):
        return []
    variant = group[0].variant
    policy_overrides, keys = _eval_settings(variant)
    largest = max((run.data[name] for run in group), key=_size)
    policies = [policy for run in group for policy in evaluation.policies_of(run, runs, policy_overrides)]
    workers = variant.pipeline.eval.workers if variant.pipeline.eval else None
    stage = EvaluateOnData(policies, largest.dataset, episodes=keys.episodes, seed=keys.seed, workers=workers)
    inputs = keys.model_dump() | {
        "format": _FORMAT,
        "data": name,
        "data set": largest.fingerprint,
        "checkpoints": evaluation.checkpoint_inputs(runner, policies, group),
    }
    if is_trained and not runner.folders.find("eval", inputs) and not _has_episodes(stage):
        return []
    folder = runner.folders.find_or_add(title, "eval", inputs)

    def make() -> None:
        earlier = runner.folders.earlier(folder, "format", "data", "seed")
        with claim(folder.path, "eval", stage.inputs()):
            reuse.predictions(earlier, {policy.identity for policy in policies}, folder.path)
        stage.run(folder.path)

    remark = "" if largest.exists else "if any episode is held out"
    if runner.run(title, folder, folder.has_finished(results.SUMMARY), make, remark):
        return read_stored(folder.path / results.SUMMARY, ErrorVerdict).scores
    return None


def _may_hold_out(run: Run, data: PreparedDataset) -> bool:
    """Foretell whether a run that is still to be trained will hold out episodes of a data set."""
    fraction = run.variant.recipe.data.held_out
    return bool(split_for(data.dataset, fraction).scored if data.exists else fraction)


def _size(data: PreparedDataset) -> tuple[bool, int]:
    """Order data sets by their episodes. One that is still to be made may turn out to be the largest."""
    return not data.exists, len(data.dataset.kept)


def _has_episodes(stage: EvaluateOnData) -> bool:
    """Tell whether any episode is left to score. A policy fits its own data, so no other check can fail."""
    try:
        stage.check()
    except InputError:
        return False
    return True
