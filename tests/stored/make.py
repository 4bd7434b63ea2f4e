"""This command archives what the present version stores: `python -m tests.stored.make`.

Run it once for each release that adds or changes a format, and keep the older archives.
"""

import contextlib
import json
import os
import shutil
import socket
import sqlite3
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import embodia
from embodia.platform import tracking
from tests.stored import archives, commands, make_data, make_runs, stand_ins, tiny_models


def later_jobs(log):
    """These jobs keep out of MLflow, whose store the first job has filled."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracking, "run", lambda *_: contextlib.nullcontext(mock.MagicMock(id=None)))
        tiny_models.write_all(Path("models"))
        make_data.curated(log)
        make_data.driven(log)
        make_data.simulated(log)
        stand_ins.for_later_jobs(patch, "recordings")
        make_data.derived(log)
        make_runs.practised(log)
        make_runs.lerobot(log)
        make_runs.other_models(log)
        make_runs.results(log)


def main():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with (
        archives.own_place(embodia.__version__) as folder,
        contextlib.chdir(folder),  # MLflow notes the current folder in a new store
        tempfile.TemporaryDirectory() as elsewhere,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("EMBODIA_HOME", str(folder / "home"))
        patch.setattr(socket, "gethostname", lambda: "node")  # a run's events name its hosts
        tiny_models.shrink_built_in(patch)
        expected = make_runs.first_job(Path(elsewhere))
        log = commands.Log(Path(elsewhere))
        later_jobs(log)
        make_runs.unsent()
        Path(archives.EXPECTED).write_text(json.dumps(expected | log.expected, indent=1))
        with contextlib.closing(sqlite3.connect("home/mlflow.db")) as store:
            store.execute("VACUUM")
        shutil.rmtree("home/cache", ignore_errors=True)
        archives.pack(folder, embodia.__version__)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    main()
