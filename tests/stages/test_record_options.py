"""`record` and pipelines hand a simulator its options, and a folder is bound to them."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest

from embodia import api
from embodia.errors import InputError
from embodia.platform import cluster, plugins, tracking
from embodia.platform.cluster import worker_pool
from embodia.schema import Schema
from embodia.stages.record import RecordExpert


class Painter:
    class Options(Schema):
        colour: str = "red"

    def __init__(self, task, options):
        self.colour = self.Options(**options).colour

    def check_expert(self):
        pass

    def record(self, seeds, folder, name):
        (folder / name).write_text(self.colour)
        return len(seeds)


@pytest.fixture(autouse=True)
def _painter_in_this_process(monkeypatch):
    def pool(build, *_, **__):
        return SimpleNamespace(results=lambda jobs, _: map(build(), jobs), close=lambda: None)

    monkeypatch.setattr(plugins, "load", lambda group, name: Painter)
    monkeypatch.setattr(worker_pool, "WorkerPool", pool)
    monkeypatch.setattr(cluster, "count", lambda resource: 1)
    monkeypatch.setattr(tracking, "run", lambda *_: nullcontext(mock.MagicMock()))


def test_the_options_reach_the_worker_and_bind_the_folder(tmp_path):
    api.record("paint:wall", tmp_path, episodes=1, overrides={"simulator.colour": "blue"})
    assert (tmp_path / "trajectory_0").read_text() == "blue"
    with pytest.raises(InputError, match=r"simulator\.colour"):
        api.record("paint:wall", tmp_path, episodes=1)


def test_without_options_the_inputs_are_those_of_the_first_release():
    assert RecordExpert("paint:wall", 3).inputs() == {"task": "paint:wall", "episodes": 3, "seed": 0}


@pytest.mark.parametrize("key, hint", [("simulator.color", "'colour'"), ("simulater.colour", "'simulator'")])
def test_a_mistyped_key_is_refused_before_any_work(tmp_path, key, hint):
    with pytest.raises(InputError, match=f"Did you mean {hint}"):
        api.record("paint:wall", tmp_path / "out", overrides={key: "blue"})
    assert not (tmp_path / "out").exists()
