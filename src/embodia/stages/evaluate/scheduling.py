"""This module decides which policy runs on which seeds: all alike, or the promising ones on more."""

from collections.abc import Sequence

from embodia.errors import Unfinished
from embodia.eval import selection
from embodia.eval.eval_policy import EvalPolicy
from embodia.eval.results import Row
from embodia.eval.verdict import Verdict, judge
from embodia.platform import progress
from embodia.stages.evaluate.runner import Runner, counting

Scored = dict[str, list[Row]]  # by checkpoint: the rows that its scores come from


def equal_shares(runner: Runner, field: Sequence[EvalPolicy]) -> tuple[Verdict, Scored]:
    rows = runner.play([(entrant, runner.arena.suite.seeds) for entrant in field])
    scored = {
        one.name: its for one, its in zip(field, rows, strict=True) if one.identity not in runner.dropped
    }
    return judge(_some(scored)), scored


def select(runner: Runner, field: Sequence[EvalPolicy]) -> tuple[Verdict, Scored]:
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
