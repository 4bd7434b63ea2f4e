"""This module offers the augment stage as a function."""

from embodia.api.arguments import Location, Overrides, Summary, command, keys, require_positive, text


@command
def augment(
    dataset: Location,
    out: Location,
    *,
    mode: str,
    model: Location | None = None,
    copies: int = 1,
    limit: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    card: Location | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Write copies of a data set's episodes in which only the pictures differ.

    `overrides` holds settings of the mode, as in {"pictures": "my-backgrounds"}.
    """
    from embodia.stages.augment import Augment

    require_positive(copies=copies, limit=limit, workers=workers)
    if seed:
        require_positive(seed=seed)
    stage = Augment(
        dataset,
        mode,
        model=text(model),
        copies=copies,
        limit=limit,
        seed=seed,
        workers=workers,
        card=text(card),
        overrides=keys(overrides),
    )
    return stage.run(out).summary
