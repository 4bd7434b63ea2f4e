"""Ray Data: a function over many items, on every node."""

import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any

from embodia.errors import InputError
from embodia.platform import cluster

_RETRIES = 1  # of a task whose process died; Ray Data would go on for ever
_LARGEST_BLOCK = 32


def map_stream[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    workers: int | None = None,
    *,
    crashed: Callable[[Item], Result],
) -> Iterator[Result]:
    """Yields results as they finish. An item that kills its process each time gets `crashed(item)`."""
    ray = cluster.connect()
    from ray import cloudpickle, data

    context = data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.max_errored_blocks = -1  # their items are tried one by one below
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # nothing else sets max_retries yet
    shared = ray.put(function)

    def apply(row: dict[str, bytes]) -> dict[str, bytes]:
        work, block = ray.get(shared), cloudpickle.loads(row["items"])
        return {"results": cloudpickle.dumps({n: _attempt(work, item) for n, item in block.items()})}

    compute = data.TaskPoolStrategy(workers)  # with no limit, it also uses nodes that join later
    workers = workers or max(cluster.count("CPU"), 1)
    rows = [
        {"items": cloudpickle.dumps({n: items[n] for n in block})} for block in _blocks(len(items), workers)
    ]
    blocks = data.from_items(rows, override_num_blocks=len(rows))
    missing = dict.fromkeys(range(len(items)))
    for row in blocks.map(apply, compute=compute, max_retries=_RETRIES).iter_rows():
        for number, attempt in cloudpickle.loads(row["results"]).items():
            del missing[number]
            yield _result(attempt)

    alone = ray.remote(max_retries=_RETRIES)(_attempt)
    for numbers in batched(missing, workers):
        for number, task in [(number, alone.remote(shared, items[number])) for number in numbers]:
            try:
                yield _result(ray.get(task))
            except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
                yield crashed(items[number])


def _blocks(items: int, workers: int) -> Iterator[range]:
    """Large ones first, as each costs a tenth of a second; single items last, so workers end together."""
    start = 0
    while start < items:
        size = min(-(-(items - start) // (2 * workers)), _LARGEST_BLOCK)
        yield range(start, start + size)
        start += size


def _attempt(function: Callable[[Any], Any], item: Any) -> tuple[Any, Exception | None]:
    """An error travels as a value, so that only a dead process loses a block."""
    try:
        return function(item), None
    except InputError as error:
        return None, error
    except Exception:
        return None, RuntimeError(f"A worker failed:\n{traceback.format_exc()}")


def _result(attempt: tuple[Any, Exception | None]) -> Any:
    result, error = attempt
    if error:
        raise error
    return result
