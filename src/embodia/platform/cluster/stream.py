"""This module maps a function over many items with Ray Data, on every node of the cluster."""

import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any

from embodia.arithmetic import ceil_div
from embodia.errors import InputError
from embodia.platform import cluster
from embodia.platform.storage import locks

_RETRIES = 1  # of a task whose process died; Ray Data would go on for ever
_LARGEST_BLOCK = 32  # items

type _Attempt = tuple[Any, Exception | None]  # an item's result, or the error that it raised


def map_stream[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    workers: int | None = None,
    *,
    crashed: Callable[[Item], Result],
) -> Iterator[Result]:
    """Yield `function(item)` as each finishes, or `crashed(item)` for one that always kills its process."""
    ray = cluster.connect()
    from ray import cloudpickle, data

    _configure(data.DataContext.get_current())
    stored_function = ray.put(function)
    permit = locks.current_permit()

    def run_block(row: dict[str, bytes]) -> dict[str, bytes]:
        own_function = ray.get(stored_function)
        block = cloudpickle.loads(row["items"])
        attempts = {index: _attempt(own_function, item, permit) for index, item in block.items()}
        return {"results": cloudpickle.dumps(attempts)}

    compute = data.TaskPoolStrategy(workers)  # with no limit, it also uses nodes that join later
    workers = workers or max(cluster.count("CPU"), 1)
    rows = []
    for indices in _blocks(len(items), workers):
        rows.append({"items": cloudpickle.dumps({index: items[index] for index in indices})})
    blocks = data.from_items(rows, override_num_blocks=len(rows))
    missing = dict.fromkeys(range(len(items)))
    for row in blocks.map(run_block, compute=compute, max_retries=_RETRIES).iter_rows():
        for index, attempt in cloudpickle.loads(row["results"]).items():
            del missing[index]
            yield _result(attempt)

    # The missing items were in blocks whose process died. One at a time, they show which is to blame.
    run_alone = ray.remote(max_retries=_RETRIES)(_attempt)
    for batch in batched(missing, workers):
        tasks = {index: run_alone.remote(stored_function, items[index], permit) for index in batch}
        for index, task in tasks.items():
            try:
                yield _result(ray.get(task))
            except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
                yield crashed(items[index])


def _configure(context: Any) -> None:
    """Make Ray Data quiet, and let it go on after it has lost a block."""
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.max_errored_blocks = -1
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # nothing else sets max_retries yet


def _blocks(items: int, workers: int) -> Iterator[range]:
    """Split the indices of the items into blocks.

    Large blocks come first, as each costs a tenth of a second. Single items come last, so that the workers
    end together.
    """
    start = 0
    while start < items:
        size = min(ceil_div(items - start, 2 * workers), _LARGEST_BLOCK)
        yield range(start, start + size)
        start += size


def _attempt(function: Callable[[Any], Any], item: Any, permit: locks.Permit | None) -> _Attempt:
    """Apply the function. An error travels as a value, so that only a dead process loses a block."""
    try:
        with locks.writing_under(permit):
            return function(item), None
    except InputError as error:
        return None, error
    except Exception:
        return None, RuntimeError(f"A worker failed:\n{traceback.format_exc()}")


def _result(attempt: _Attempt) -> Any:
    result, error = attempt
    if error:
        raise error
    return result
