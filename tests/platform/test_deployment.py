"""The files in platform/. Run as a module, this installs ShellCheck from conda-forge."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import typer.main
import yaml

from embodia.cli import app
from embodia.pipelines.plan import plan
from tests.support import ROOT

PREFIX = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "embodia/shellcheck"


def validator(name):
    found = shutil.which(name, path=PREFIX / "bin") or shutil.which(name)
    return found or pytest.skip(f"{name} is not installed")


def test_the_scripts_pass_shellcheck():
    scripts = [ROOT / "platform/train.sbatch", ROOT / "platform/mlflow-server.sh"]
    assert subprocess.run([validator("shellcheck"), *scripts], check=False).returncode == 0


@pytest.mark.slow
def test_sbatch_accepts_the_options_and_gets_as_far_as_its_controller(tmp_path):
    lines = ["ClusterName=test", "SlurmctldHost=localhost(127.0.0.1)", "SlurmctldPort=1", "MessageTimeout=1"]
    (tmp_path / "slurm.conf").write_text(
        "\n".join([*lines, "SelectType=select/cons_tres", "GresTypes=gpu", ""])
    )
    script = (ROOT / "platform/train.sbatch").read_text()

    def complaint(text):
        variables = os.environ | {"SLURM_CONF": str(tmp_path / "slurm.conf")}
        command = [validator("sbatch"), "--test-only"]
        return subprocess.run(
            command, input=text, env=variables, capture_output=True, text=True, check=False
        ).stderr

    assert "allocation failure" in complaint(script)
    assert "unrecognized option" in complaint(script.replace("--requeue", "--no-such-option"))


def test_torchrun_accepts_the_slurm_scripts_options():
    from torch.distributed.run import parse_args

    words = shlex.split(
        (ROOT / "platform/train.sbatch").read_text().partition(" torchrun \\")[2].replace("\\\n", "")
    )
    parsed = parse_args(words)
    assert (parsed.module, parsed.training_script, parsed.training_script_args) == (
        True,
        "embodia",
        ["train", "$@"],
    )


def test_the_ray_job_asks_for_what_it_provides_and_fits():
    spec = yaml.safe_load((ROOT / "platform/rayjob.yaml").read_text())["spec"]
    _, name, *words = shlex.split(spec["entrypoint"])
    asked = typer.main.get_command(app).commands[name].make_context(name, words).params
    (workers,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    gpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert (asked["nodes"], asked["gpus_per_node"]) == (workers["replicas"], int(gpus))
    assert plan(asked["recipe"], nodes=asked["nodes"], gpus_per_node=asked["gpus_per_node"])["fits"]
    assert f"ray=={spec['rayClusterSpec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


if __name__ == "__main__":
    tool = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if tool and not PREFIX.exists():
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run([tool, "create", "-y", "-q", *channel, "-p", PREFIX, "shellcheck"], check=False)
