"""This module runs blind trials, in which every policy tries each scene and the operator is not told which.

The drive's data set is the only record. Each episode's id names its trial, so a repeat finds what is missing,
and `embodia edit` can mend an outcome or drop a trial to have it run again.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from embodia.checkpoints.policy_ref import PolicyRef
from embodia.datasets import corrections
from embodia.datasets.convert.staging import Staged
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Edits
from embodia.errors import InputError
from embodia.eval import trial_table
from embodia.eval.eval_policy import EvalPolicy
from embodia.eval.trials import Trial, judge_trials
from embodia.eval.verdict import PlannerRecord
from embodia.lineage import records
from embodia.platform.progress import say
from embodia.policies.remote import NOT_FINITE
from embodia.stages.drive.session import Session
from embodia.stages.evaluate import publishing

TABLE = "trials.csv"

_EPISODE_ID = "scene {scene}, policy {policy}"  # scenes count from 1, and policies from 0
_PARSED_EPISODE_ID = re.compile(_EPISODE_ID.format(scene=r"(\d+)", policy=r"(\d+)"))


def refuse_repeated(policies: Sequence[PolicyRef]) -> None:
    """Refuse a policy that is given twice, as a table could not tell its two sets of trials apart."""
    name, times = Counter(policy.name for policy in policies).most_common(1)[0]
    if times > 1:
        raise InputError(
            f"{name} is given {times} times. Trials compare different policies, so name it once."
        )


def order_in(scene: int, identities: Sequence[str], seed: int) -> list[int]:
    """Return the order in which the policies try a scene.

    The orders of as many scenes as there are policies form a random Latin square, so each policy has each
    place once in them. The policies' identities are part of the seed, or else an operator who has seen one
    comparison's order would know that of the next.
    """
    size = len(identities)
    square, row = divmod(scene - 1, size)
    generator = np.random.default_rng([seed, square, *" ".join(identities).encode()])
    policies, rows, places = (generator.permutation(size) for _ in range(3))
    return policies[(rows[row] + places) % size].tolist()


def run(session: Session, out: Path, scenes: int) -> None:
    """Drive those trials of the first `scenes` scenes that `out` still lacks."""
    policies = session.policies
    done = {(trial.scene, trial.policy) for trial in _recorded_trials(out, session.recorded, policies)}
    for scene in range(1, scenes + 1):
        order = order_in(scene, [policy.identity for policy in policies], session.seed)
        for place, policy in enumerate(order, 1):
            if (str(scene), policies[policy].name) not in done:
                again = ", in the same scene as before" if place > 1 else ""
                session.wait_for_scene(f"Scene {scene} of {scenes}: trial {place} of {len(order)}{again}.")
                _drive_trial(session, scene, policy)


def _drive_trial(session: Session, scene: int, policy: int) -> None:
    driven = session.judge(session.drive(policy, session.seed + scene - 1, blind=True))
    if driven.fault == NOT_FINITE and driven.frames:  # as in `eval`, and a repeat would only do it again
        say(f"{NOT_FINITE} The trial is a failure.")
        driven.fault = None
        driven.success = False
    session.keep(driven, _EPISODE_ID.format(scene=scene, policy=policy), blind=True)
    if driven.interventions and driven.success:
        say("You took over, so the trial counts as the policy's failure.")


def conclude(
    out: Path,
    episodes: Sequence[Staged],
    policies: Sequence[PolicyRef],
    scenes: int,
    planner: PlannerRecord | None = None,
) -> dict[str, Any]:
    """Write the table, the verdict and the report, and return the verdict, if all scenes are done.

    Before that there is none, because the scores would tell the operator who drove the last trials.
    """
    trials = _recorded_trials(out, episodes, policies)
    done = {(trial.scene, trial.policy) for trial in trials}
    whole_scenes = takewhile(lambda scene: all((str(scene), one.name) in done for one in policies), count(1))
    finished = len(list(whole_scenes))
    if finished < scenes:
        sooner = f", or give --trials {finished} for a verdict on those" if finished else ""
        say(f"Scenes that are done: {finished} of {scenes}. Repeat the command to go on{sooner}.")
        return {}
    table = out / TABLE
    trial_table.write(table, trials)
    subjects = [EvalPolicy(policy.name, policy.identity, policy.step, {}, policy) for policy in policies]
    verdict = judge_trials(
        trials,
        str(table),
        hashlib.sha256(table.read_bytes()).hexdigest(),
        policies={subject.name: records.of_policy(subject) for subject in subjects},
    )
    overrides = {subject.name: subject.overrides for subject in subjects if subject.overrides}
    verdict = verdict.model_copy(update={"overrides": overrides, "planner": planner})
    publishing.publish_trials(verdict, out)
    return verdict.model_dump(mode="json")


def _recorded_trials(out: Path, episodes: Sequence[Staged], policies: Sequence[PolicyRef]) -> list[Trial]:
    """Return the trials among the episodes. One that was broken off has no outcome, and is no trial."""
    if not episodes:
        return []
    edits = Edits.read(out)
    takeovers = corrections.driven_by_person(Dataset(out, edits=Edits()))  # a trim must not hide one
    trials = []
    for number, episode in enumerate(episodes):
        edit = edits.of(number)
        success = episode.success if edit.success is None else edit.success
        named = _PARSED_EPISODE_ID.fullmatch(episode.episode_id or "")
        if success is None or edit.dropped or not named:
            continue
        scene, policy = named.groups()
        taken_over = bool(takeovers[number])
        trials.append(
            Trial(
                policy=policies[int(policy)].name,
                scene=scene,
                success=success and not taken_over,
                task=episode.task,
                episode=number,
                taken_over=taken_over,
            )
        )
    return trials
