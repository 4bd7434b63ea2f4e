"""Bad input exits 2 with one message and no traceback, before any cluster starts."""

import signal
import sys

import pytest

from embodia import cli
from embodia.platform import cluster


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run dmeo", "Did you mean 'demo'"),
        ("run demo --out {out} --set train.set.stesp=1", "Did you mean 'steps'"),
        ("run demo --out {out} --set eval.set.seed=100", "seeds that its demonstrations may use"),
        ("record maniskill:PushCub {out}", "Did you mean 'PushCube-v1'"),
        ("record mujoco:x {out}", "no simulator 'mujoco'"),
        ("record PushCube-v1 {out}", "SIMULATOR:TASK"),
        ("ingest {out}-missing {out}", "does not exist"),
        ("train tniy --data {data} --out {out}", "Did you mean 'tiny'"),
        ("train missing.yaml --data {data} --out {out}", "missing.yaml is not a file"),
        ("train tiny --data {out}-missing --out {out}", "does not exist"),
        ("train tiny --data {run} --out {out}", "not a finished LeRobot data set"),
        ("train tiny --data {data} --out {out} --set policy.chunck=4", "Did you mean 'chunk'"),
        ("train tiny --data {data} --out {out} --set data.without=[idel]", "Did you mean 'idle'"),
        ("train tiny --data {data} --out {out} --set data.weights=[1,2]", "2 weights for 1 data set"),
        ("train tiny --data {data} --out {out} --set policy.robot.cameras=[wirst]", "Did you mean 'wrist'"),
        ("train tiny --data {data} --out {out} --model {out}-missing", "does not exist"),
        ("train tiny --data {data} --out {out} --model {data}", "has no transformer/config.json"),
        ("train tiny --data {data} --out {out} --workers 33", "too small for 33 workers"),
        ("train tiny --data {data} --out {data}", "did not make it"),
        ("eval {run} --suite pushcub --out {out}", "Did you mean 'pushcube'"),
        ("eval {data} --suite pushcube --out {out}", "holds no checkpoint"),
        ("eval {run} --suite pushcube --out {out}", "does not fit maniskill:PushCube-v1: the rate is 15 Hz"),
        ("eval {run} --suite pushcube --out {out} --embodiment driod", "Did you mean 'droid'"),
        ("eval --suite pushcube --out {out}", "Name a checkpoint"),
        ("eval {run} --suite pushcube --out {out} --set variations=[ligth]", "Did you mean 'light'"),
        ("eval {run} --suite pushcube --out {out} --set simulator.stesp=9", "Did you mean 'steps'"),
        ("eval --replay {data} --suite pushcube --out {out}", "cannot be replayed"),
        ("export {run} {out} --to onnx", "diffusers, groot-n15, lerobot"),
        ("doctor --model {data}", "no model of an installed kind of policy"),
        ("eval {run} --suite pushcube --out {out} --set policy.chunk=4", "takes only inference settings"),
        ("serve {run} --port 0 --set policy.sampling_step=4", "Did you mean 'policy.sampling_steps'"),
        ("serve {run} --port 0 --set policy.execute=99", "a chunk has only 8 actions"),
        ("imagine {run} --data {data} --out {out} --set policy.guidance=0", "greater than 0"),
        ("train tiny --data {data} --out {out} --set objective.type=imitaton", "Did you mean 'imitation'"),
    ],
)
def test_it_is_refused(command, message, droid, trained, tmp_path, monkeypatch, capsys):
    words = [word.format(data=droid, run=trained, out=tmp_path / "out") for word in command.split()]
    monkeypatch.setattr(sys, "argv", ["embodia", *words, "--json"])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(cluster, "connect", lambda: pytest.fail("a cluster was started"))
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
