"""A GPU is known by its name, and one that torch cannot use is refused."""

import os
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from embodia import simulators
from embodia.cli import app
from embodia.errors import InputError
from embodia.platform import compiling, devices, drivers, gpu_models
from tests import robots, support


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A10G", 70),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA GeForce RTX 4090", 165),
        ("rtx4090", 165),
        ("4090", 165),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_name_finds_its_own_data_sheet_and_no_other(name, tflops):
    assert getattr(gpu_models.find(name), "tflops", None) == tflops


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """This machine has no GPU, until a test gives it the signs of one in this folder."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(drivers, "_DEVICE_FILES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]:
        monkeypatch.delenv(name)
    return tmp_path


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def trained(one_rank, models, tmp_path_factory):
    """This run drives the robot of the suite pushcube."""
    pytest.importorskip("mani_skill")
    folder, robot = (
        tmp_path_factory.mktemp("panda"),
        simulators.create("maniskill:PushCube-v1", {}).embodiment,
    )
    data = robots.make_dataset(folder / "data", robot, episodes=1, frames=12, size=(48, 48))
    return support.train(support.job(folder / "run", models["qwen"], [data], steps=1))


@pytest.mark.parametrize("command", ["train", "serve", "eval"])
def test_a_command_refuses_a_gpu_that_torch_cannot_use(trained, droid, machine, command):
    program(machine / "nvidia-smi", "echo 'NVIDIA GeForce RTX 4090, 535.183.01'")
    arguments = {
        "train": ["tiny", "--data", droid, "--out", machine / "run"],
        "serve": [trained, "--port", 0],
        "eval": [trained, "--suite", "pushcube", "--out", machine / "eval"],
    }
    error = CliRunner().invoke(app, [command, *map(str, arguments[command])]).exception
    assert isinstance(error, InputError)
    assert "RTX 4090 with driver 535.183.01" in str(error) and "make setup" in str(error)


def test_only_hiding_every_gpu_lets_the_cpu_train(machine, monkeypatch):
    drivers.refuse_unusable_gpu()
    with pytest.raises(InputError, match="Ray counts one"):
        drivers.refuse_unusable_gpu(assigned=True)
    (machine / "nvidia3").touch()  # a container has only the files of its own GPUs
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all"), monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(InputError, match="nvidia3"):
        drivers.refuse_unusable_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    drivers.refuse_unusable_gpu()


def test_a_laptops_integrated_graphics_are_no_gpu_to_train_on(machine):
    (machine / "kfd").touch()
    drivers.refuse_unusable_gpu()
    program(machine / "rocm-smi", "")
    with pytest.raises(InputError, match="kfd"):
        drivers.refuse_unusable_gpu()


def test_a_card_that_the_build_has_no_code_for_is_refused(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for")

    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(InputError, match=r"no kernel image is available .* device\. Install a build"):
        devices.refuse_missing_kernels(torch.device("cuda", 0))


def test_the_switch_that_turns_compiling_off_is_named(monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert "TORCH_COMPILE_DISABLE" in compiling.why_cannot_compile(torch.device("cpu"), torch.float32)


@pytest.mark.slow
def test_a_compiler_without_pythons_headers_is_found_out_by_compiling(tmp_path):
    complaint = "fatal error: Python.h: No such file or directory"
    script = f'case "$*" in *--version*|-v) exec g++ "$@";; esac\necho "{complaint}" >&2; exit 1'
    broken = {"CXX": str(program(tmp_path / "g++-14", script)), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    code = "import torch; from embodia.platform import compiling\n"
    code += "print(compiling.why_cannot_compile(torch.device('cpu'), torch.bfloat16))"
    said = subprocess.check_output([sys.executable, "-c", code], env=os.environ | broken, text=True)
    assert complaint in said and "bfloat16" in said and "python3-dev" in said
