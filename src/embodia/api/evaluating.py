"""This module offers the three forms of `embodia eval` as one function."""

from collections.abc import Sequence

from embodia.api.arguments import (
    Location,
    Overrides,
    Summary,
    command,
    keys,
    require_positive,
    require_seed,
    several,
    text,
)
from embodia.errors import InputError


@command
def evaluate(
    policies: Location | Sequence[Location] = (),
    suite: Location | None = None,
    out: Location | None = None,
    *,
    data: Location | None = None,
    trials: Location | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    select: bool = False,
    watch: bool = False,
    replay: Location | None = None,
    planner: Location | None = None,
    workers: int | None = None,
    policy_workers: int | None = None,
    embodiment: str | None = None,
    card: Location | None = None,
    compile: bool | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Rank policies in the simulators of a `suite`, or on the held-out episodes of `data`.

    With `trials`, a CSV table of outcomes, the policies that it names are ranked and none is run. `out` is
    required. `overrides` holds keys of the suite, the planner's settings, and inference settings such as
    `policy.sampling_steps`.

    The result names the `best` policy, and has a list of `scores`. With `data`, a score has the `checkpoint`,
    `episodes` and `action_error`. Otherwise it has the `checkpoint`, `episodes` and `successes` in one task,
    and `ranking` sums them for each policy.
    """
    from embodia.stages.evaluate import Evaluate, EvaluateOnData, EvaluateTrials

    require_positive(workers=workers)
    if out is None:
        raise InputError("Give `out`, the folder for the results and the report.")
    if planner is not None and (trials is not None or data is not None):
        raise InputError("--planner needs a --suite, in whose episodes it names the subtasks.")
    if trials is not None:
        others = (suite, data, episodes, seed, replay, workers, policy_workers, embodiment, card, compile)
        if policies or select or watch or overrides or any(other is not None for other in others):
            raise InputError(
                "--trials takes its policies and outcomes from the table. Give only --out with it."
            )
        return EvaluateTrials(trials).run(out).summary
    if data is not None:
        if suite is not None or select or watch or replay or policy_workers is not None:
            raise InputError("--data goes without --suite, --select, --watch, --replay and --policy-workers.")
        require_positive(episodes=episodes)
        require_seed(seed)
        on_data = EvaluateOnData(
            several(policies),
            data,
            card=text(card),
            embodiment=embodiment,
            episodes=episodes,
            seed=seed or 0,
            workers=workers,
            compile=compile,
            overrides=keys(overrides),
        )
        return on_data.run(out).summary
    if suite is None:
        raise InputError(
            "Give a --suite to score in a simulator, or --data to score on recorded episodes, or a table "
            "of --trials."
        )
    if policy_workers:  # 0 keeps the model in the simulator workers
        require_positive(policy_workers=policy_workers)
    stage = Evaluate(
        several(policies),
        suite,
        card=text(card),
        embodiment=embodiment,
        workers=workers,
        policy_workers=policy_workers,
        select=select,
        watch=watch,
        replay=replay,
        planner=planner,
        compile=compile,
        overrides=keys(overrides, episodes=episodes, seed=seed),
    )
    return stage.run(out).summary
