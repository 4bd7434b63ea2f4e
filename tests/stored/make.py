"""Makes an archive of what this version stores: `python -m tests.stored.make FOLDER`.

Run it once for each release that changes a format, and keep the older archives. FOLDER must be new, and its
path ends up in the files.
"""

import json
import os
import sqlite3
import sys
import tarfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

JOB = """
data:
  towels: {source: ./recordings, task: Fold the towel}
train:
  recipe: tiny
  set: {steps: 2, save_untrained: false, batch: 2, compile: false, optimizer.ema: true,
        optimizer.warmup_steps: 0, optimizer.decay_steps: 9, data.held_out: 0}
eval: {suite: ./line.yaml}
"""
SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "action_dim": 16}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "rope_axes_dim": [4, 2, 2]}


def first_actions(run):
    """What the last checkpoint does in a fixed situation."""
    from embodia.checkpoints import loading
    from embodia.checkpoints.resolve import resolve
    from embodia.embodiment import Observation, Situation
    from tests.datasets.helpers import numbered

    seen = Observation({"cam_high": numbered(3)}, np.linspace(-1, 1, 14, dtype=np.float32))
    policy = loading.PolicyCache().load(resolve(str(run))[-1])
    return policy.act(0, [Situation("Fold the towel", [seen], seed=5, step=0)])[0]


def without_ray(patch, data):
    from embodia.datasets.convert.sources import open_source
    from embodia.platform.storage import Source
    from tests.lineage.test_lineage import in_this_process

    in_this_process(patch, open_source(Source(data)).card.embodiment)


def main(folder):
    import torch.distributed as dist

    import embodia
    from embodia.policies.cosmos3 import tiny
    from tests import support
    from tests.datasets.helpers import write_aloha

    folder.mkdir(parents=True)
    os.chdir(folder)  # MLflow notes the current folder in a new store
    os.environ.update(EMBODIA_HOME=str(folder / "home"), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tiny.TRANSFORMER |= SIZES
    tiny.VAE |= {"base_dim": 2, "decoder_base_dim": 2}
    for number in range(2):
        write_aloha(folder / f"recordings/episode_{number}.hdf5", steps=12, seed=number)
    (folder / "job.yaml").write_text(JOB)
    (folder / "line.yaml").write_text("{tasks: ['toy:line'], episodes: 2, videos: 0}")
    run, onward = folder / "out/train", folder.with_name(f"{folder.name}-onward")
    with pytest.MonkeyPatch.context() as patch:
        without_ray(patch, folder / "recordings")
        embodia.run(folder / "job.yaml", folder / "out")
        patch.setenv("EMBODIA_HOME", str(onward / "home"))
        embodia.run(folder / "job.yaml", onward, overrides={"train.set.steps": 4, "eval": None})
    expected = {"actions": first_actions(run).tolist(), "losses": support.metrics(onward / "train")}
    (folder / "expected.json").write_text(json.dumps(expected))
    with closing(sqlite3.connect(folder / "home/mlflow.db")) as store:
        store.execute("VACUUM")

    def kept(member):
        if "home/cache" in member.name:
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(Path(__file__).with_name(f"{version('embodia')}.tar.xz"), "w:xz") as archive:
        archive.add(folder, ".", filter=kept)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
