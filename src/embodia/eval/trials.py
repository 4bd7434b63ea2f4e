"""This module gives the verdict on trials, which are episodes that an operator set up and judged."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import ClassVar

from embodia.eval.judging import judge
from embodia.eval.verdict import SIGNIFICANCE_LEVEL, Standing, Verdict, short_names
from embodia.platform.storage.files import natural_order
from embodia.policies.lineage import PolicyRecord
from embodia.schema import Schema

type Scene = tuple[str, str]  # a task, and the name of one of its scenes

_SCENES_NAMED = 3


class Trial(Schema):
    """A trial is one attempt of one policy at one scene."""

    policy: str
    scene: str
    success: bool
    task: str = ""
    # These two are known of the trials that `drive` ran.
    episode: int | None = None  # its number in the drive's data set
    taken_over: bool = False  # the operator had to drive, so it counts as a failure

    # `judge` also asks for what only a simulator's episodes vary in.
    variation: ClassVar[str] = "nominal"
    step: ClassVar[None] = None
    success_at_end: ClassVar[None] = None
    invalid_action: ClassVar[bool] = False

    @property
    def cluster(self) -> Scene:
        """The scene. Two tasks that both have a scene 1 share only its name."""
        return self.task, self.scene


class TrialVerdict(Verdict):
    """This verdict is on trials, which it lists, as the table that they came from may change."""

    table: str  # the location of that table
    table_sha256: str
    trials: list[Trial]
    notes: list[str]  # what a reader of the ranking could otherwise get wrong

    @property
    def names(self) -> dict[str, str]:
        """What tables call each policy. Paths are shortened, and a user's own names are not."""
        names = [standing.checkpoint for standing in self.ranking]
        return short_names(names) if self.policies else {name: name for name in names}

    def in_words(self, standing: Standing) -> str:
        if self.has_best and standing.checkpoint != self.best and not standing.paired:
            return "not compared"
        return super().in_words(standing)

    def by_scene(self) -> dict[Scene, dict[str, list[Trial]]]:
        """Group the trials by scene, and then by policy."""
        scenes: dict[Scene, dict[str, list[Trial]]] = defaultdict(dict)
        for trial in self.trials:
            scenes[trial.cluster].setdefault(trial.policy, []).append(trial)
        return scenes


def judge_trials(
    trials: Sequence[Trial],
    table: str,
    sha256: str,
    notes: Sequence[str] = (),
    policies: Mapping[str, PolicyRecord] | None = None,
) -> TrialVerdict:
    """Rank the policies by their trials. Policies that do equally well come in the order of their names.

    `policies` has their records, if more than their names is known.
    """
    names = sorted({trial.policy for trial in trials}, key=natural_order)
    ranked = judge({name: [trial for trial in trials if trial.policy == name] for name in names})
    about = {
        "table": table,
        "table_sha256": sha256,
        "trials": trials,
        "notes": [],
        "policies": policies or {},
    }
    verdict = TrialVerdict.model_validate(dict(ranked) | about)
    return verdict.model_copy(update={"notes": [*notes, *_cautions(verdict)]})


def _cautions(verdict: TrialVerdict) -> list[str]:
    scenes = verdict.by_scene()
    cautions = []
    unpaired = [scene for scene, by_policy in scenes.items() if len(by_policy) < len(verdict.ranking)]
    if unpaired:
        cautions.append(
            f"Not every policy was tried in {_listed(unpaired)}. Every trial counts for its policy's rate, "
            "but two policies are compared only in the scenes that both had."
        )
    repeated = [scene for scene, by_policy in scenes.items() if max(map(len, by_policy.values())) > 1]
    if repeated:
        cautions.append(
            f"A policy has several trials in {_listed(repeated)}. All count, and the first is paired with "
            "another policy's first, and so on. They weigh less than trials in new scenes would."
        )
    for standing in verdict.ranking[1:]:
        if not standing.paired:
            cautions.append(
                f"{verdict.names[standing.checkpoint]} has no scene in common with "
                f"{verdict.names[verdict.best]}, so nothing says which is better. Give both the same scenes."
            )
    takeovers = Counter(verdict.names[trial.policy] for trial in verdict.trials if trial.taken_over)
    if takeovers:
        counts = ", ".join(f"{count} of {name}" for name, count in sorted(takeovers.items()))
        cautions.append(f"Trials in which the operator took over count as failures: {counts}.")
    comparisons = len(verdict.ranking) - 1
    smallest_p = 2 * 0.5 ** len(scenes) * comparisons  # if one policy won every scene
    if smallest_p >= SIGNIFICANCE_LEVEL:
        cautions.append("So few scenes cannot tell any two policies apart. Try more.")
    return cautions


def _listed(scenes: Sequence[Scene]) -> str:
    """Name the first few scenes, as in "the scenes 1, 2, 3 and 4 more"."""
    names = [f"{scene} ({task})" if task else scene for task, scene in scenes[:_SCENES_NAMED]]
    more = f" and {len(scenes) - len(names)} more" if len(scenes) > len(names) else ""
    return f"the scene{'s' if len(scenes) > 1 else ''} {', '.join(names)}{more}"
