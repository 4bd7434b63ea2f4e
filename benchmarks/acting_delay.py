"""What late answers cost on PushCube, and how real-time chunking changes the jumps between chunks.

The loop and the executor are those of `embodia eval` under the variation `latency_4steps`. The wait for the
first answer counts against the time limit. A jump is the distance from the last action of one chunk to the
first that is played of the next, and a step is that between two played actions of one chunk.
"""

import argparse
import json
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path

import numpy as np

TASK = "maniskill:PushCube-v1"
FIRST_SEED = 1_000_000
TIME_LIMIT = 50  # steps
LATENCY = 4  # steps
BLOCK = 5  # episodes that step together, as in `eval` on a CPU


@dataclass(frozen=True)
class Case:
    latency: int | None = LATENCY
    skips_past_rows: bool = True
    real_time_chunking: bool = False


@dataclass(frozen=True)
class Score:
    success: float
    jump: float
    step: float


class UntilSolved:
    """These scenes end an episode at its first success, after which nothing is scored."""

    def __init__(self, scenes):
        self.instructions = scenes.instructions
        self.observe = scenes.observe
        self._scenes = scenes

    def step(self, episodes, actions):
        statuses = self._scenes.step(episodes, actions)
        return [replace(status, over=status.over or status.success) for status in statuses]


def score(simulator, policy, case, episodes):
    from embodia.policies import chunks
    from embodia.rollout import loop

    jumps = []
    steps = []

    def act_late(situations):
        told = situations
        if not case.real_time_chunking:
            told = [replace(one, previous_actions=None, delay=0) for one in situations]
        answers = []
        for situation, chunk in zip(situations, chunks.whole_chunks(policy, 0, told), strict=True):
            past = situation.delay
            if not case.skips_past_rows:  # the executor skips this padding, and plays the first row
                chunk = np.concatenate([chunk[:past], chunk])[: len(chunk)]
            if past:
                jumps.append(np.linalg.norm(chunk[past] - situation.previous_actions[past - 1]))
                steps.extend(np.linalg.norm(np.diff(chunk[past:], axis=0), axis=1))
            answers.append(chunk)
        return answers

    def act_at_once(situations):
        return policy.act(0, situations)

    act = act_at_once
    real_time = None
    if case.latency:
        act = act_late
        real_time = loop.RealTime(case.latency, chunks.executed_length(policy), simulator.embodiment.action)
    steps_allowed = TIME_LIMIT - (case.latency or 0)
    successes = []
    for seeds in batched(range(FIRST_SEED, FIRST_SEED + episodes), BLOCK):
        scenes = UntilSolved(simulator.start(seeds, simulator.variations[0]))
        for trajectory in loop.collect(scenes, act, seeds=seeds, real_time=real_time):
            successes.append((trajectory.first_success or np.inf) <= steps_allowed)
    return Score(*(float(np.mean(values or np.nan)) for values in (successes, jumps, steps)))


def measure(demo, trained, out, episodes):
    """Print the table, and return the ratios. `trained` is the demo's policy, trained with `max_delay`."""
    from embodia import simulators
    from embodia.checkpoints.loading import PolicyCache
    from embodia.checkpoints.resolve import resolve_stored

    cases = {
        "no delay": (demo, Case(latency=None)),
        "late, from the first row": (demo, Case(skips_past_rows=False)),
        "late, aligned": (demo, Case()),
        "late, guided chunking": (demo, Case(real_time_chunking=True)),
    }
    if trained:
        cases["trained: late, aligned"] = (trained, Case())
        cases["trained: late, trained chunking"] = (trained, Case(real_time_chunking=True))
    scores = {}
    print(f"{f'{episodes} seeds, {LATENCY} steps late':<34}{'success':>8}{'jump':>8}{'step':>8}")
    with closing(simulators.create(TASK)) as simulator, closing(PolicyCache()) as cache:
        for name, (run, case) in cases.items():
            found = score(simulator, cache.load(resolve_stored(str(run))), case, episodes)
            scores[name] = found
            distances = f"{found.jump:>8.3f}{found.step:>8.3f}" if case.latency else ""
            print(f"{name:<34}{found.success:>8.0%}{distances}", flush=True)
    rows = {name: vars(found) for name, found in scores.items()}
    out.mkdir(parents=True, exist_ok=True)
    (out / "delay.json").write_text(json.dumps(rows, indent=1))

    def against_no_delay(name):
        return scores[name].success / max(scores["no delay"].success, 1 / episodes)

    ratios = {
        "late": against_no_delay("late, guided chunking"),
        "late_unaligned": against_no_delay("late, from the first row"),
        "jumps_guided": scores["late, aligned"].jump / scores["late, guided chunking"].jump,
    }
    if trained:
        without = scores["trained: late, aligned"].jump
        ratios["jumps_trained"] = without / scores["trained: late, trained chunking"].jump
    return {name: round(float(ratio), 3) for name, ratio in ratios.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path, help="the demo's run or checkpoint")
    parser.add_argument("--trained", type=Path, help="the same, trained with policy.max_delay=4")
    parser.add_argument("--out", type=Path, default=Path("runs/acting"))
    parser.add_argument("--episodes", type=int, default=100)
    options = parser.parse_args()
    print(json.dumps({"ratios": measure(options.demo, options.trained, options.out, options.episodes)}))


if __name__ == "__main__":
    main()
