"""This module holds the eval stage for recorded data, which ranks policies without a simulator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from embodia.checkpoints.policy_ref import PolicyRef
from embodia.checkpoints.resolve import card_for_data
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION
from embodia.datasets.episode_view import mean_action
from embodia.errors import InputError
from embodia.eval import error_verdict, open_loop, report, results
from embodia.eval.error_verdict import ErrorVerdict, Measured
from embodia.eval.eval_policy import EvalPolicy
from embodia.lineage import records
from embodia.platform import progress
from embodia.platform.cluster import model_workers
from embodia.platform.storage.files import each, read_stored, write_json
from embodia.platform.storage.output import claim
from embodia.policies import inference
from embodia.stages.evaluate import fair_episodes, predicting, publishing
from embodia.stages.evaluate.eval_policies import resolve_all
from embodia.stages.evaluate.predicting import PredictionJob, PredictionWorker
from embodia.stages.protocol import StageResult

_EPISODES = 100  # at most, unless the user asks for more
_FEW_EPISODES = 5
_EPISODES_PLOTTED = 3
_POLICIES_PLOTTED = 2

type _Jobs = Mapping[str, Sequence[PredictionJob]]  # for each policy's name, a job for each episode


@dataclass
class EvaluateOnData:
    """This stage ranks policies by how well they predict the actions of episodes that none trained on."""

    policies: Sequence[str | Path | PolicyRef]
    data: str | Path | Dataset
    card: str | None = None
    embodiment: str | None = None
    episodes: int | None = None
    seed: int = 0
    workers: int | None = None
    compile: bool | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def inputs(self) -> dict[str, Any]:
        """A repeat may change all else, as predictions are stored by the policy and by the episode."""
        return {"data": self._dataset.name}

    def check(self) -> None:
        _ = self._episodes_and_notes

    def run(self, out: str | Path) -> StageResult:
        self.check()
        with claim(out, "eval", self.inputs()) as out:
            jobs = self._jobs(out)
            self._predict([job for own in jobs.values() for job in own], out)
            verdict = self._verdict(jobs)
            summary = out / results.SUMMARY
            reused = summary.exists() and read_stored(summary, ErrorVerdict) == verdict
            self._write_report(out, verdict, jobs)
            write_json(summary, verdict)
            if not reused:
                publishing.log_errors(verdict, self._policies, records.of_dataset(self._dataset), out)
            return StageResult(out, reused, verdict.model_dump(mode="json"))

    @cached_property
    def _dataset(self) -> Dataset:
        if isinstance(self.data, Dataset):
            return self.data
        return Dataset(self.data, card_for_data(self.card, self.data))

    @cached_property
    def _policies(self) -> list[EvalPolicy]:
        """The policies, each matched to the data set's robot under the data set's name."""
        policy_overrides, other_keys = inference.split_overrides(self.overrides)
        if other_keys:
            raise InputError(f"With --data there is no suite, so --set takes no {', '.join(other_keys)}.")
        if not self.policies:
            raise InputError("Name a checkpoint, a run or a policy server.")
        dataset = self._dataset
        found = resolve_all(self.policies, self.card, self.embodiment, policy_overrides)
        return [EvalPolicy.on_data(policy, dataset) for policy in found]

    @cached_property
    def _episodes_and_notes(self) -> tuple[list[int], list[str]]:
        lineage = {policy.name: records.of_policy(policy) for policy in self._policies}
        return fair_episodes.choose(lineage, self._dataset, self.episodes or _EPISODES)

    def _jobs(self, out: Path) -> _Jobs:
        stamps = predicting.episode_stamps(self._dataset, self._episodes_and_notes[0])
        jobs: dict[str, list[PredictionJob]] = {}
        for evaluated in self._policies:
            assert evaluated.policy
            robot = evaluated.robots[self._dataset.name]
            jobs[evaluated.name] = []
            for episode, stamp in stamps.items():
                seed = self.seed + episode
                file = predicting.prediction_file(out, evaluated.policy, robot[0], episode, seed, stamp)
                jobs[evaluated.name].append(PredictionJob(evaluated.policy, robot, episode, seed, file))
        return jobs

    def _predict(self, jobs: Sequence[PredictionJob], out: Path) -> None:
        """Make the predictions that are not stored yet."""
        is_stored = each(lambda job: job.file.exists(), jobs, out)
        missing = list(
            {job.file: job for job, stored in zip(jobs, is_stored, strict=True) if not stored}.values()
        )
        if not missing:
            return
        finished = model_workers.run_jobs(
            partial(PredictionWorker, self._dataset, self.compile),
            missing,
            self.workers,
            failed=lambda job: f"{job.policy.name} failed in episode {job.episode}",
        )
        with progress.bar("eval", len(missing)) as show_progress:
            for done, _ in enumerate(finished, 1):
                show_progress(done)

    def _verdict(self, jobs: _Jobs) -> ErrorVerdict:
        dataset = self._dataset
        parts = dataset.embodiment.action
        episodes, notes = self._episodes_and_notes
        recorded = [dataset.episode_rows(ACTION, episode) for episode in episodes]

        def errors_of(predictions: Sequence[np.ndarray]) -> np.ndarray:
            pairs = zip(predictions, recorded, strict=True)
            return np.array(
                [open_loop.column_errors(predicted, actions, parts) for predicted, actions in pairs]
            )

        measured = {}
        for policy in self._policies:
            predictions = [job.stored() for job in jobs[policy.name]]
            horizon = predictions[0].horizon
            still = [open_loop.standing_still(actions, parts, horizon) for actions in recorded]
            errors = errors_of([prediction.actions for prediction in predictions])
            measured[policy.name] = Measured(policy.step, horizon, errors, errors_of(still))
        scores = error_verdict.rank(measured)
        best = scores[0].checkpoint
        mean = mean_action(dataset, np.setdiff1d(dataset.kept, episodes).tolist() or episodes)
        mean_errors = errors_of([np.broadcast_to(mean, actions.shape) for actions in recorded])
        verdict = ErrorVerdict(
            scores=scores,
            best=best,
            data=str(dataset.root),
            episodes=episodes,
            joints=dataset.column_names(ACTION),
            units=[part.unit for part in parts for _ in range(part.size)],
            baselines={
                "standing_still": error_verdict.baseline(measured[best].standing_still),
                "mean_action": error_verdict.baseline(mean_errors),
            },
            notes=notes,
            policies={policy.name: records.of_policy(policy) for policy in self._policies},
            overrides={policy.name: policy.overrides for policy in self._policies if policy.overrides},
            conversions={one.name: list(one.conversions) for one in self._policies if one.conversions},
        )
        return verdict.model_copy(update={"notes": [*notes, *_cautions(verdict), error_verdict.PROXY]})

    def _write_report(self, out: Path, verdict: ErrorVerdict, jobs: _Jobs) -> None:
        """Write the report, with plots of the leading policies over a few whole episodes."""
        count = len(verdict.episodes)
        plotted = {}
        for index in np.unique(np.linspace(0, count - 1, _EPISODES_PLOTTED).round().astype(int)):
            episode = verdict.episodes[index]
            leaders = [score.checkpoint for score in verdict.scores[:_POLICIES_PLOTTED]]
            predicted = [jobs[name][index].stored().actions for name in leaders]
            title = f"Episode {episode}: {self._dataset.task_at(episode)}"
            plotted[title] = (self._dataset.episode_rows(ACTION, episode), predicted)
        runs = {policy.name: policy.run for policy in self._policies if policy.run}
        report.write_errors(out, verdict, plotted, self._dataset.embodiment.fps, runs)


def _cautions(verdict: ErrorVerdict) -> list[str]:
    """Return what a reader of the ranking could otherwise get wrong."""
    cautions = []
    best = verdict.scores[0]
    if best.action_error is None:
        cautions.append("Every policy gave NaN actions.")
    elif best.action_error >= min(baseline.action_error for baseline in verdict.baselines.values()):
        cautions.append("No policy beats both baselines, which see no picture.")
    if len(verdict.episodes) < _FEW_EPISODES:
        cautions.append("So few episodes tell policies apart only if they differ widely. Hold out more.")
    if len({score.horizon for score in verdict.scores}) > 1:
        cautions.append("A policy that answers with fewer actions is asked more often, which favours it.")
    if len(set(verdict.units) - {"unknown"}) > 1:
        cautions.append("The joints have different units, so those with large numbers decide the ranking.")
    return cautions
