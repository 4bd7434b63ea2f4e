"""A command that needs an extra names it."""

import re
import sys

import pytest

from embodia.cli import app
from embodia.errors import InputError

# For each extra, these are the modules that it brings.
MODULES = {
    "sim": ["mani_skill", "sapien"],
    "libero": ["libero"],
    "gym": ["gym_aloha", "gym_pusht", "metaworld"],
    "smolvla": ["num2words"],
    "groot": ["tree"],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "line"),
    [
        ("sim", "record maniskill:PushCube-v1 out"),
        ("sim", "run demo --out out"),
        ("sim", "eval {run} --suite maniskill-droid --out out"),
        ("sim", "drive {run} --robot maniskill-droid:PushCube-v1 --out out"),
        ("sim", "reinforce tiny-ppo --model {run} --suite maniskill-droid --out out"),
        ("libero", "eval {run} --suite libero-10 --out out"),
        ("gym", "eval {run} --suite pusht --out out"),
        ("gym", "eval {run} --suite metaworld --out out"),
        ("smolvla", "train smolvla --model new --data {data} --out out"),
        ("groot", "train groot --model new --data {data} --out out"),
    ],
)
def test_a_missing_extra_is_named_with_its_command(extra, line, trained, droid, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in MODULES[extra]:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"extra `{extra}`.*pip install \S*{re.escape(f'[{extra}]')}"):
        app(line.format(run=trained, data=droid).split(), standalone_mode=False)
