"""This module evaluates all runs of a job in a suite, so that they are compared on the same episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from embodia.checkpoints import Checkpoint
from embodia.checkpoints.policy_ref import StoredPolicy
from embodia.eval import results
from embodia.eval.verdict import Verdict
from embodia.pipeline import reuse
from embodia.pipeline.stages import StageRunner
from embodia.pipeline.training import Run
from embodia.platform.storage.files import read_stored
from embodia.platform.storage.output import claim
from embodia.policies.base_model import digest
from embodia.schema import stable_dump
from embodia.stages.evaluate import Evaluate

_FORMAT = results.Row.model_fields["version"].default


def evaluate(runner: StageRunner, name: str, stage: Evaluate, runs: Sequence[Run]) -> Verdict | None:
    """Run one suite's eval stage on every checkpoint. Returns None while the results are still to come."""
    # Several runs of reinforcement learning may have the same start, which is scored once.
    by_name = {one.name: one for run in runs for one in policies_of(run, runs, stage.policy_overrides)}
    policies = list(by_name.values())
    inputs = stable_dump(stage.suite, exclude={"timeout", "simulator"}) | {
        "format": _FORMAT,
        "simulator": sorted(stage.suite.simulator.items()),
        "select": stage.select,
        "checkpoints": checkpoint_inputs(runner, policies, runs),
    }
    if stage.planner_inputs:
        inputs["planner"] = digest(stage.planner_inputs)
    folder = runner.folders.find_or_add(name, "eval", inputs)

    def make() -> None:
        earlier = runner.folders.earlier(folder, "format", "seed", "simulator", "end_at_success", "planner")
        identities = {policy.identity for policy in policies}
        with claim(folder.path, "eval", stage.inputs()):
            reuse.evaluated_episodes(earlier, identities, stage.resolved_suite, folder.path)
        stage.with_policies(policies).run(folder.path)

    summary = folder.path / results.SUMMARY
    done = folder.has_finished(results.SUMMARY)
    if done and stage.planner and folder.path.parent == runner.out:  # another output is only read
        planner = read_stored(summary, Verdict).planner
        done = not (planner and planner.has_failed)
    return read_stored(summary, Verdict) if runner.run(name, folder, done, make) else None


def policy_name(run: Run, checkpoint: Checkpoint, runs: Sequence[Run]) -> str:
    """Return a checkpoint's name in the results: its path, and its variant if several variants share it."""
    maker = run.maker_of(checkpoint)
    is_shared = maker.is_shared_among([*runs, *(other.start for other in runs if other.start)])
    return f"{checkpoint.path} ({maker.label})" if is_shared else str(checkpoint.path)


def within_job(name: str) -> str:
    """Shorten a policy's name to its path under the job's output, which may have been moved."""
    return "/".join(name.split("/")[-3:])  # RUN/checkpoints/STEP


def policies_of(run: Run, runs: Sequence[Run], overrides: Mapping[str, Any]) -> list[StoredPolicy]:
    """Return a run's candidates with the recipe's present inference settings, and then with `overrides`."""
    policies = []
    for checkpoint in run.candidates:
        inference_settings = run.maker_of(checkpoint).inference_settings
        policy = StoredPolicy.of_checkpoint(checkpoint).overridden({**inference_settings, **overrides})
        policies.append(replace(policy, name=policy_name(run, checkpoint, runs)))
    return policies


def checkpoint_inputs(
    runner: StageRunner, policies: Sequence[StoredPolicy], runs: Sequence[Run]
) -> list[Any]:
    """Return what binds an eval stage's folder to its policies, and in a plan to the runs still to come."""
    names_and_identities = sorted((within_job(policy.name), policy.identity) for policy in policies)
    runs_to_come = [] if runner.executes else [run.path.name for run in runs if not run.checkpoints]
    return [*names_and_identities, *runs_to_come]
