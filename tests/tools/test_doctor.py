import os
import shutil
import socket
import sys
from types import SimpleNamespace

import psutil
import pytest

from embodia.platform import plugins
from embodia.tools.doctor import checks as doctor
from embodia.tools.doctor import simulation
from embodia.tools.doctor.probes import outcome, probes
from tests import support


@pytest.fixture(autouse=True)
def _nothing_configured(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "EMBODIA_ROBOTWIN"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)


@pytest.fixture
def nobody():
    """An address on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def fails(name, *words):
    status, detail = outcome(name)
    return status == "failed" and all(word in detail for word in words)


@pytest.mark.slow
def test_this_machine_passes():
    checks = {check["name"]: check["status"] for check in support.embodia_json("doctor")["checks"]}
    needed = ["collectives", "vulkan", "codecs", "ray", "mlflow", "storage", "disk"]
    assert [checks[name] for name in needed] == ["ok"] * 7 and checks["robotwin"] == "absent"


@pytest.mark.slow
def test_a_failed_all_reduce_gets_its_fix(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    check = doctor.check("collectives")
    assert not check.ok and "nosuch0" in check.detail and "Check GLOO_SOCKET_IFNAME" in check.detail


def test_what_is_optional_is_absent_and_no_failure(monkeypatch):
    monkeypatch.setattr(simulation, "find_spec", lambda name: None)
    monkeypatch.setenv("CXX", "no-such-compiler"), monkeypatch.setenv("PATH", "")
    assert [outcome(name)[0] for name in ("vulkan", "robotwin", "compiler")] == ["absent"] * 3
    assert "'.[sim]'" in outcome("vulkan")[1]


def test_a_gpu_that_torch_cannot_use_is_a_failure(monkeypatch, tmp_path):
    monkeypatch.setattr("embodia.platform.devices.kind", lambda: SimpleNamespace(type="cpu"))
    monkeypatch.setattr("torch.accelerator.is_available", lambda: False)
    monkeypatch.setattr("embodia.platform.drivers._DEVICE_FILES", tmp_path)
    monkeypatch.setenv("PATH", "")
    for name in [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]:
        monkeypatch.delenv(name)
    assert outcome("accelerators")[0] == "absent"
    (tmp_path / "nvidia0").touch()
    assert fails("accelerators", "cannot use it", "make setup")


def test_each_failure_has_its_fix(monkeypatch, tmp_path, nobody):
    from embodia.simulators import vulkan

    assert [outcome(name)[0] for name in ("codecs", "storage")] == ["ok", "ok"]
    monkeypatch.setattr("av.codecs_available", {"h264", "hevc", "libx264", "mjpeg", "png"})
    assert fails("codecs", "lacks libdav1d", "pip install")
    monkeypatch.setattr(vulkan, "_working_driver", lambda probe: None)
    monkeypatch.setattr(vulkan, "select", vulkan.select.__wrapped__)
    assert fails("vulkan", "-m embodia.simulators.vulkan")
    monkeypatch.setenv("RAY_ADDRESS", nobody)
    assert fails("ray", nobody, "Start it")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{nobody}")
    assert fails("mlflow", "MLFLOW_TRACKING_URI", "Start it")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**29))
    assert fails("disk", "only 0.5 GiB", "Make room")
    monkeypatch.setenv("EMBODIA_ROBOTWIN", str(tmp_path))
    assert fails("robotwin", "EMBODIA_ROBOTWIN_PYTHON")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{nobody}")
    assert fails("storage", "no credentials", "AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "a"), monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "b")
    assert fails("storage", "cannot be reached", "AWS_ENDPOINT_URL")
    (tmp_path / "file").touch()
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "file/home"))
    assert fails("storage", "Not a directory", "Set EMBODIA_HOME")


@pytest.mark.slow
def test_s3_is_tried_with_its_keys(tmp_path, monkeypatch):
    from tests import s3

    with s3.serving(tmp_path) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert "takes the credentials" in outcome("storage")[1]
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert fails("storage", "refuses us", "AWS_SECRET_ACCESS_KEY")


def test_robotwin_is_started_and_a_hang_or_a_crash_leaves_nothing_behind(monkeypatch, tmp_path):
    from tests.simulators.robotwin.test_bridge import FILES

    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("EMBODIA_ROBOTWIN", str(tmp_path))
    monkeypatch.setenv("EMBODIA_ROBOTWIN_PYTHON", sys.executable)
    assert outcome("robotwin")[0] == "ok"
    (tmp_path / "sapien.py").write_text("import os; os.kill(os.getppid(), 9)")
    assert "ended with status -9" in doctor.check("robotwin").detail
    (tmp_path / "sapien.py").write_text("import time; time.sleep(600)")
    before = psutil.Process().children(recursive=True)
    check = doctor.check("robotwin", patience=2)
    assert not check.ok and check.detail.startswith("There was no answer in 2 s. Finish installing")
    assert psutil.Process().children(recursive=True) == before


def test_a_simulator_brings_its_own_check(monkeypatch):
    def check_of(function):
        simulators = {"mine": SimpleNamespace(check_installation=function), "unchecked": object}
        monkeypatch.setattr(plugins, "load_all", lambda group: simulators)
        assert "unchecked" not in probes()
        return outcome("mine")

    assert check_of(lambda: "It starts.") == ("ok", "It starts.")
    status, detail = check_of(lambda: plugins.require_extra("mine", "no_such_module", "Mine"))
    assert status == "absent" and "pip install '.[mine]'" in detail
    status, detail = check_of(lambda: 1 / 0)
    assert status == "failed" and detail.startswith("division by zero. Finish installing mine")
