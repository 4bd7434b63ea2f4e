"""A function over items in a forked process."""

import multiprocessing
import os
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from embodia.errors import InputError
from embodia.platform.cluster.forking import map_forked


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def work(item):
    if item == "crash":
        os._exit(1)
    if item == "refuse":
        raise InputError("bad input")
    if item == "odd error":
        raise NeedsTwoArguments("this", "that")
    return item.upper()


def test_results_keep_their_order_and_a_crash_costs_one_item():
    before = psutil.Process().children()
    results = map_forked(work, ["a", "crash", "crash", "b", "crash"], crashed=lambda _: None)
    assert list(results) == ["A", None, None, "B", None]
    assert psutil.Process().children() == before


def shouted(items):
    return list(map_forked(work, items, crashed=str))


def test_it_works_in_a_worker_of_the_callers_own_pool():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(shouted, [["a", "b"]]) == ["A", "B"]


def test_an_item_waits_until_its_result_is_wanted(tmp_path):
    with closing(map_forked(Path.touch, [tmp_path / "a", tmp_path / "b"], crashed=str)) as results:
        next(results)
        time.sleep(0.2)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize(
    ("item", "error", "message"),
    [("refuse", InputError, "^bad input$"), ("odd error", RuntimeError, "this and that")],
)
def test_an_error_is_not_taken_for_a_crash(item, error, message):
    with pytest.raises(error, match=message):
        list(map_forked(work, [item], crashed=str))
