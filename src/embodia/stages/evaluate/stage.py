"""The eval stage: policies run closed-loop in a simulator, all on the same seeds, and are ranked."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Any

from embodia.errors import InputError, Unfinished
from embodia.eval import report, results, selection
from embodia.eval.eval_policy import EvalPolicy
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.results import Row
from embodia.eval.suite import Suite
from embodia.eval.verdict import Verdict, judge, short_names
from embodia.lineage import records
from embodia.platform import progress, tracking
from embodia.platform.config import settings
from embodia.platform.redaction import redacted
from embodia.platform.storage.files import location, read_stored, write_json
from embodia.platform.storage.output import StageResult, claim
from embodia.platform.tracking import registry
from embodia.stages.evaluate import eval_policies
from embodia.stages.evaluate.runner import Runner, counting

Scored = dict[str, list[Row]]  # by checkpoint: the rows that its scores come from


def evaluate(
    policies: Sequence[str | Path],
    suite_name: str | Path,
    out: str | Path,
    *,
    card: str | None = None,
    embodiment: str | None = None,
    workers: int | None = None,
    policy_workers: int | None = None,
    select: bool = False,
    watch: bool = False,
    replay: str | Path | None = None,
    compile: bool | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> StageResult:
    suite, title = settings.load("suite", suite_name, Suite, overrides), Path(suite_name).stem
    names = list(map(str, policies))
    if replay and (select or watch):
        raise InputError("--replay has nothing to select or to watch. Leave those flags out.")
    if not (names or replay):
        raise InputError("Name a checkpoint, a run or a policy server, or a data set with --replay.")
    arena = ResolvedSuite.open(suite, as_recorded=bool(replay))
    arrivals: Iterator[list[EvalPolicy]]
    if replay:
        arrivals = iter([eval_policies.replays(replay, names, arena, card, embodiment)])
    elif watch:
        arrivals = eval_policies.watching(names, arena, card, embodiment)
    else:
        arrivals = iter([eval_policies.policies(names, arena, card, embodiment)])
    request = request_for(suite, replay, card, embodiment)
    with claim(out, "eval", request) as out, ExitStack() as stack:
        parameters = (
            request
            | suite.model_dump()
            | {"suite": suite_name, "policies": names, "out": out, "select": select}
        )
        run = cache(lambda: stack.enter_context(tracking.run("eval", parameters)))
        runner = stack.enter_context(
            closing(Runner(arena, out, workers, policy_workers, run, beside_training=watch, compile=compile))
        )
        before = read_stored(out / results.SUMMARY, Verdict) if (out / results.SUMMARY).exists() else None
        tracked: set[str] = set()

        def conclude(field: Sequence[EvalPolicy], verdict: Verdict, scored: Scored) -> Verdict:
            verdict = _publish(runner, title, field, verdict, scored)
            if verdict != before or run.cache_info().currsize:
                _track(run(), field, verdict, out, tracked)
            return verdict

        for field in arrivals:
            runner.admit(field)
            if watch or not select:
                verdict = conclude(field, *_equal_shares(runner, field))
            if watch:
                runner.rest()
        if select:
            verdict = conclude(field, *_select(runner, field))
        if verdict.missing_episodes:
            raise Unfinished(
                f"{verdict.missing_episodes} episodes were given up after repeated faults. The results in "
                f"{out} leave them out. Repeat the command to try them again."
            )
        return StageResult(out, not run.cache_info().currsize, verdict.model_dump(mode="json"))


def request_for(
    suite: Suite, replay: str | Path | None = None, card: str | None = None, embodiment: str | None = None
) -> dict[str, Any]:
    """A rerun may change the episodes and the policies: rows go by a policy's identity, and are kept."""
    return suite.model_dump(include={"tasks", "variations", "seed", "simulator"}) | {
        "replay": replay and location(replay),
        "card": card,
        "embodiment": embodiment,
    }


def _equal_shares(runner: Runner, field: Sequence[EvalPolicy]) -> tuple[Verdict, Scored]:
    rows = runner.play([(entrant, runner.arena.suite.seeds) for entrant in field])
    scored = {
        one.name: its for one, its in zip(field, rows, strict=True) if one.identity not in runner.dropped
    }
    return judge(_some(scored)), scored


def _select(runner: Runner, field: Sequence[EvalPolicy]) -> tuple[Verdict, Scored]:
    suite, played = runner.arena.suite, {entrant.name: list[Row]() for entrant in field}
    size = selection.seeds_per_turn(suite.episodes, runner.block_size)
    total = selection.turns(len(field), suite.episodes, size) * size * len(runner.arena.cells)
    with progress.bar("select", total) as bar:
        advance = counting(bar)

        def play(turns: Sequence[selection.Turn]) -> list[list[bool]]:
            requests = [
                (field[i], range(suite.seed + n * size, suite.seed + (n + 1) * size)) for i, n in turns
            ]
            found = runner.play(requests, report=lambda _: None)
            for (entrant, _), rows in zip(requests, found, strict=True):
                played[entrant.name] += rows
            advance(sum(map(len, found)))
            return [
                [False] * size if entrant.identity in runner.dropped else [row.success for row in rows]
                for (entrant, _), rows in zip(requests, found, strict=True)
            ]

        order = [field[i] for i in selection.race(len(field), suite.episodes, size, play)]
    played = _some({one.name: played[one.name] for one in field if one.identity not in runner.dropped})
    winner = next(entrant for entrant in order if played.get(entrant.name))
    (fresh,) = runner.play([(winner, suite.fresh_seeds)])
    verdict = judge(played, [entrant.name for entrant in order], fresh)
    return verdict, played | ({winner.name: fresh} if fresh else {})


def _some(scored: Scored) -> Scored:
    if not any(scored.values()):
        raise Unfinished("Faults left no policy to score. Repeat the command to try again.")
    return scored


def _publish(
    runner: Runner, title: str, field: Sequence[EvalPolicy], verdict: Verdict, scored: Scored
) -> Verdict:
    ledger, out = runner.ledger, runner.out
    faults = Counter(entry.fault for entry in ledger.entries)
    verdict = verdict.model_copy(
        update={
            "setups": ledger.setups(),
            "faults": {part: faults[part] for part in ("simulator", "policy")},
            "missing_episodes": sum(runner.given_up.values()),
            "suite_name": title,
            "suite": redacted(runner.arena.suite.model_dump(mode="json")),
            "policies": {one.name: records.of_policy(one) for one in field if scored.get(one.name)},
        }
    )
    ledger.tidy()
    write_json(out / results.SUMMARY, verdict)
    runner.film(filmed := report.worth_a_film(verdict, scored, runner.arena.suite.videos))
    runs = {entrant.name: entrant.run for entrant in field if entrant.run}
    report.write(out, verdict, scored, ledger.entries, filmed, runs)
    return verdict


def _track(
    run: tracking.Run, field: Sequence[EvalPolicy], verdict: Verdict, out: Path, done: set[str]
) -> None:
    """A curve over training steps for each task and variation, and for each source if there are several."""
    sources = {entrant.name: str(entrant.run or entrant.name) for entrant in field}
    labels = short_names(sources.values())
    varied = len({score.variation for score in verdict.scores}) > 1
    points = []
    for score in (score for score in verdict.scores if score.checkpoint not in done):
        parts = [labels[sources[score.checkpoint]]] * (len(labels) > 1) + [
            score.task,
            *[score.variation] * varied,
        ]
        name = "/".join(part.replace("/", "-") for part in parts)
        at_end = None if score.successes_at_end is None else score.successes_at_end / score.episodes
        points.append((score.step or 0, {f"success/{name}": score.rate, f"success_at_end/{name}": at_end}))
    _link(run, verdict, out, done)
    done.update(sources)
    best = {"best/success": verdict.ranking[0].rate} | {
        f"faults/{part}": n for part, n in verdict.faults.items()
    }
    run.log_metrics([*points, (0, best)])
    for name in (results.SUMMARY, report.REPORT):
        run.log_file(out / name)


def _link(run: tracking.Run, verdict: Verdict, out: Path, done: set[str]) -> None:
    """From the scores to the model versions and their data, and from each version to its score."""
    title, new = verdict.suite_name, [policy for name, policy in verdict.policies.items() if name not in done]
    trainings = [one.training for policy in new for one in policy.ancestry() if one.training]
    records.log_data(run, [data for training in trainings for data in training.data], "training")
    for standing in verdict.ranking:
        policy = verdict.policies[standing.checkpoint]
        score = {"success": f"{standing.rate:.3f}", "ci95": "{:.3f} to {:.3f}".format(*standing.ci95)}
        best = standing.verdict == "best"
        if best or standing.checkpoint not in done:
            tags = {f"success.{title}": score["success"], f"results.{title}": out}
            records.register(run, policy, tags, f"The best solves {standing.rate:.0%}" if best else "")
        if best and verdict.selected and not verdict.missing_episodes:
            tags = records.version_tags(policy) | score | {"results": out}
            run.register(title, tags, alias=registry.BEST)
            progress.say(f"In MLflow's registry, {registry.model_name(title)}@{registry.BEST} is the winner.")
