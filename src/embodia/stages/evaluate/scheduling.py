"""This module decides which policy runs on which seeds: all alike, or the promising ones on more."""

from collections.abc import Sequence

from embodia.errors import Unfinished
from embodia.eval import selection
from embodia.eval.eval_policy import EvalPolicy
from embodia.eval.judging import judge
from embodia.eval.results import Row
from embodia.eval.verdict import Verdict
from embodia.platform import progress
from embodia.stages.evaluate.runner import Runner, counting

Scored = dict[str, list[Row]]  # by checkpoint: the rows that its scores come from


def score_all(runner: Runner, policies: Sequence[EvalPolicy]) -> tuple[Verdict, Scored]:
    """Run every policy on all of the suite's seeds, and rank them."""
    seeds = runner.resolved_suite.suite.seeds
    rows_by_policy = runner.score([(policy, seeds) for policy in policies])
    scored = {
        policy.name: rows
        for policy, rows in zip(policies, rows_by_policy, strict=True)
        if policy.identity not in runner.dropped
    }
    _require_rows(scored)
    return judge(scored), scored


def select(runner: Runner, policies: Sequence[EvalPolicy]) -> tuple[Verdict, Scored]:
    """Find the best policy on part of the episodes, and score it again on seeds that had no part in that."""
    best_first, rows_by_name = _race(runner, policies)
    scored = {
        policy.name: rows_by_name[policy.name] for policy in policies if policy.identity not in runner.dropped
    }
    _require_rows(scored)
    winner = next(policy for policy in best_first if scored.get(policy.name))
    (fresh_rows,) = runner.score([(winner, runner.resolved_suite.suite.fresh_seeds)])
    verdict = judge(scored, [policy.name for policy in best_first], fresh_rows)
    if fresh_rows:
        return verdict, scored | {winner.name: fresh_rows}
    return verdict, scored


def _race(runner: Runner, policies: Sequence[EvalPolicy]) -> tuple[list[EvalPolicy], Scored]:
    """Run the policies a few seeds at a time, and return them best first, with each one's rows."""
    suite = runner.resolved_suite.suite
    rows_by_name: Scored = {policy.name: [] for policy in policies}
    seeds_per_turn = selection.seeds_per_turn(suite.episodes, runner.block_size)
    turn_count = selection.turn_budget(len(policies), suite.episodes, seeds_per_turn)

    def seeds_of(turn_index: int) -> range:
        first = suite.seed + turn_index * seeds_per_turn
        return range(first, first + seeds_per_turn)

    with progress.bar("select", turn_count * seeds_per_turn * len(runner.resolved_suite.cells)) as bar:
        advance = counting(bar)

        def run_turns(turns: Sequence[selection.Turn]) -> list[list[bool]]:
            requests = [(policies[policy_index], seeds_of(turn_index)) for policy_index, turn_index in turns]
            rows_by_turn = runner.score(requests, report=lambda _: None)
            successes = []
            for (policy, _), rows in zip(requests, rows_by_turn, strict=True):
                rows_by_name[policy.name] += rows
                if policy.identity in runner.dropped:  # it kept failing, so it must lose
                    successes.append([False] * seeds_per_turn)
                else:
                    successes.append([row.success for row in rows])
            advance(sum(len(rows) for rows in rows_by_turn))
            return successes

        ranking = selection.rank_checkpoints(len(policies), suite.episodes, seeds_per_turn, run_turns)
    return [policies[index] for index in ranking], rows_by_name


def _require_rows(scored: Scored) -> None:
    if not any(scored.values()):
        raise Unfinished("Faults left no policy to score. Repeat the command to try again.")
