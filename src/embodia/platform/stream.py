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

    def apply(rows: dict[str, Any]) -> dict[str, Any]:
        work = ray.get(shared)
        results = [cloudpickle.dumps(_attempt(work, cloudpickle.loads(item))) for item in rows["item"]]
        return {"number": rows["number"], "result": results}

    # A block costs tens of milliseconds, and a large one leaves cores idle at the end.
    cores = cluster.count("CPU")
    blocks = min(len(items), max(16 * cores, len(items) // 32))
    rows = [{"number": number, "item": cloudpickle.dumps(item)} for number, item in enumerate(items)]
    results = data.from_items(rows, override_num_blocks=blocks).map_batches(
        apply, batch_size=None, compute=data.TaskPoolStrategy(workers), max_retries=_RETRIES
    )
    missing = dict.fromkeys(range(len(items)))
    for batch in results.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
        for row in batch.to_pylist():
            del missing[row["number"]]
            yield _result(cloudpickle.loads(row["result"]))

    alone = ray.remote(max_retries=_RETRIES)(_attempt)
    for numbers in batched(missing, workers or cores):
        for number, task in [(number, alone.remote(shared, items[number])) for number in numbers]:
            try:
                yield _result(ray.get(task))
            except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
                yield crashed(items[number])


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
