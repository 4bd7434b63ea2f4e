"""The files in platform/. Run as a module, this installs ShellCheck from conda-forge."""

import fnmatch
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
import yaml

from embodia.cli import app
from embodia.tools.plan import plan
from tests import nodes, support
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


def ray_job():
    return {one["kind"]: one for one in yaml.safe_load_all((ROOT / "platform/rayjob.yaml").read_text())}


def test_the_ray_job_asks_for_what_it_provides_and_fits():
    spec = ray_job()["RayJob"]["spec"]
    _, name, *words = shlex.split(spec["entrypoint"])
    asked = typer.main.get_command(app).commands[name].make_context(name, words).params
    (workers,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    gpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert (asked["nodes"], asked["gpus_per_node"]) == (workers["replicas"], int(gpus))
    assert plan(asked["recipe"], nodes=asked["nodes"], gpus_per_node=asked["gpus_per_node"])["fits"]
    assert f"ray=={spec['rayClusterSpec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_the_heads_logs_are_on_a_volume_that_outlives_the_cluster(monkeypatch):
    from ray._common.utils import get_default_ray_temp_dir

    for name in ("RAY_TMPDIR", "TMPDIR"):
        monkeypatch.delenv(name, raising=False)
    pod = ray_job()["RayJob"]["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    claims = {volume["name"]: volume["persistentVolumeClaim"]["claimName"] for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: claims[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}
    assert mounts[get_default_ray_temp_dir()] == ray_job()["PersistentVolumeClaim"]["metadata"]["name"]
    assert f"USER {pod['securityContext']['fsGroup']}\n" in (ROOT / "platform/Dockerfile").read_text()


def test_the_ray_job_has_a_token_made_because_ray_asks_for_one():
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    script = "from ray._raylet import get_authentication_mode as mode, AuthenticationMode as Mode\n"
    script += "assert mode() == Mode.TOKEN"
    subprocess.run([sys.executable, "-c", script], env=variables, check=True)
    assert ray_job()["RayJob"]["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}


def test_the_ray_jobs_credentials_stay_out_of_the_image():
    (file,) = re.findall(r"--from-env-file=(\S+)", (ROOT / "platform/rayjob.yaml").read_text())
    ignored = (ROOT / "platform/Dockerfile.dockerignore").read_text().splitlines()
    assert any(fnmatch.fnmatch(file, pattern.removeprefix("**/")) for pattern in ignored)


def test_the_image_finds_the_driver_where_gke_mounts_it():
    (path,) = re.findall(r"^ENV LD_LIBRARY_PATH=(\S+)", (ROOT / "platform/Dockerfile").read_text(), re.M)
    assert "/usr/local/nvidia/lib64" in path.split(":")


_ASK_AS_A_PAGE = """
import http.client, json, sys
def status(host, origin):
    connection = http.client.HTTPConnection("node-0", 5000)
    headers = {"Host": host, "Origin": origin, "Content-Type": "application/json"}
    connection.request("POST", "/ajax-api/2.0/mlflow/runs/search", '{"experiment_ids": ["0"]}', headers)
    return connection.getresponse().status
try:
    print(json.dumps([status(*pair) for pair in json.loads(sys.argv[1])]))
except ConnectionRefusedError:
    print("[]")
"""


@pytest.mark.slow
def test_the_mlflow_servers_pages_work_from_another_host_and_other_sites_do_not(tmp_path):
    names = [
        f"{nodes.ADDRESSES[0]}:5000",
        f"{os.uname().nodename.lower()}:5000",
        "node-0:5000",
        "gateway:8080",
    ]
    welcome = [(name, f"http://{name}") for name in names]
    welcome += [
        ("node-0", "https://node-0"),
        ("10.1.2.3:5000", ""),
        ("localhost:9000", "http://localhost:9000"),
    ]
    refused = [("another.example:5000", ""), ("node-0:5000", "http://another.example")]
    with nodes.two_nodes() as (server, visitor):
        server.variables = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOST": "0.0.0.0",
            "NAMES": "Node-0, gateway:8080",
            "WORKERS": "1",
        }
        process = server.popen(ROOT / "platform/mlflow-server.sh", tmp_path)

        def statuses():
            return json.loads(
                visitor.run(sys.executable, "-c", _ASK_AS_A_PAGE, json.dumps(welcome + refused))
            )

        support.wait_until(statuses, process)
        assert statuses() == [200] * len(welcome) + [403] * len(refused)


if __name__ == "__main__":
    tool = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if tool and not PREFIX.exists():
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run([tool, "create", "-y", "-q", *channel, "-p", PREFIX, "shellcheck"], check=False)
