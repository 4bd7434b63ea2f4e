"""A key that a later release adds strands nothing that an earlier one stored."""

import hashlib
import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TypeAliasType, get_args

import pytest

import embodia
from embodia.datasets.card import load_card
from embodia.pipeline.schema import Export
from embodia.policies import PolicySpec
from embodia.schema import Schema, stable_json
from tests import support
from tests.released.surface import schemas
from tests.stored import archives

# Everything that a release stored is opened by a copy of the source, in which every schema has a new key.
WITH_NEW_KEYS = """
import json, sys
from pathlib import Path
import pytest, torch.distributed as dist
import embodia
from embodia.training.recipe import Recipe
from tests.stored import stand_ins

assert {"later_none", "later_number"} <= Recipe.model_fields.keys()
stored = Path(sys.argv[1])
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
stand_ins.for_first_job(pytest.MonkeyPatch(), stored / "recordings")
overrides = {"data.towels": {"dataset": stored / "out/ingest"}}
stages = embodia.run(stored / "job.yaml", stored / "out", overrides=overrides)["stages"]
keys = json.loads((stored / "out/train/checkpoints/step-00000002/checkpoint.json").read_text())
keys = keys["training"]["recipe"]
resumed = embodia.train("tiny", stored / "out/ingest", stored / "out/train", steps=3, overrides=keys)
print(json.dumps([[stage["reused"] for stage in stages], resumed["step"]]))
"""


def test_with_new_keys_a_stored_pipeline_reuses_every_stage_and_its_run_resumes(tmp_path, monkeypatch):
    archives.unpack("0.1.0", tmp_path / "stored")
    source = shutil.copytree(Path(embodia.__file__).parent, tmp_path / "copy/src/embodia")
    (tmp_path / "copy/configs").symlink_to(support.ROOT / "configs")
    with (source / "schema/base.py").open("a") as base:
        base.write("\n    later_none: int | None = None\n    later_number: float = 0.5\n")
    monkeypatch.setenv("PYTHONPATH", str(source.parent))
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "home"))
    command = [sys.executable, "-c", WITH_NEW_KEYS, tmp_path / "stored"]
    assert json.loads(subprocess.check_output(command, cwd=support.ROOT)) == [[True, True], 3]
    assert [event["step"] for event in support.events(tmp_path / "stored/out/train", "started")] == [0, 2]


def nested_schemas(kind):
    if isinstance(kind, TypeAliasType):
        yield from nested_schemas(kind.__value__)
    elif inspect.isclass(kind) and issubclass(kind, Schema):
        yield kind
        for field in kind.model_fields.values():
            yield from nested_schemas(field.annotation)
    else:
        for part in get_args(kind):
            yield from nested_schemas(part)


def test_each_schema_that_is_compared_or_hashed_lists_the_keys_that_it_always_stores():
    roots = [kind for name, kind in schemas().items() if not name.startswith(("pipeline", "simulator"))]
    found = {kind for root in [*roots, Export, PolicySpec] for kind in nested_schemas(root)}
    # The two base classes of plug-ins keep all keys, unless a plug-in lists its own.
    assert {kind.__name__ for kind in found if kind.ALWAYS_STORED is None} == {
        "PolicySettings",
        "ObjectiveSettings",
    }
    assert all(set(kind.ALWAYS_STORED or ()) <= kind.model_fields.keys() for kind in found)


@pytest.mark.parametrize(
    ("name", "written_by_0_1_0"), [("droid", "ad5cdfca9d2623d2"), ("realomni", "cf5272b9a92b6ba3")]
)
def test_a_card_is_hashed_as_it_was(name, written_by_0_1_0):
    assert hashlib.sha256(stable_json(load_card(name)).encode()).hexdigest()[:16] == written_by_0_1_0
