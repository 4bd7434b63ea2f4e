"""This module registers the example plug-ins as an installer would, and runs stages without a cluster."""

import contextlib
import os
import pickle
import sys
import tomllib
from unittest import mock

import pytest

from embodia.platform import cluster, plugins, tracking
from tests import support
from tests.eval import toy
from tests.support import ROOT

EXAMPLES = ROOT / "examples"


@contextlib.contextmanager
def installed(site, **more):
    """The examples, and `more` entry points by group, are found by this process and by its children."""
    groups = tomllib.loads((EXAMPLES / "pyproject.toml").read_text())["project"]["entry-points"]
    for group, points in more.items():
        groups[f"embodia.{group}"] |= points
    record = site / "embodia_examples-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: embodia-examples\nVersion: 1.0\n")
    sections = [
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
        for group, points in groups.items()
    ]
    (record / "entry_points.txt").write_text("".join(sections))
    folders = [str(site), str(EXAMPLES)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", folders + sys.path)
        patch.setenv("PYTHONPATH", os.pathsep.join(folders), prepend=os.pathsep)
        plugins.available.cache_clear()
        try:
            yield
        finally:
            plugins.available.cache_clear()


@contextlib.contextmanager
def in_this_process():
    """Workers run in this process, and nothing goes to MLflow."""
    with pytest.MonkeyPatch.context() as patch:
        toy.without_ray(patch)
        patch.setattr(cluster, "connect", lambda: pytest.fail("a cluster was started"))
        patch.setattr(tracking, "run", lambda *_, **__: contextlib.nullcontext(mock.MagicMock(id=None)))
        yield


def train_pickled(file):
    """For a forked rank, whose parent may have started before the plug-ins were registered."""
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    plugins.available.cache_clear()
    support.train(pickle.loads(file.read_bytes()))
