"""`make setup` chooses torch here. The expected builds come from PyTorch's and NVIDIA's support matrices."""

import ast
import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from scripts import bootstrap
from tests import installing
from tests.support import ROOT


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """The fixture puts an `nvidia-smi` on the path that reports a driver and its cards' capabilities."""

    def with_gpus(driver, *cards):
        program = tmp_path / "nvidia-smi"
        program.write_text(
            f"#!/bin/sh\ncase $1 in *driver_version) echo {driver};;\n"
            f"*compute_cap) printf '%s\\n' {' '.join(cards)}; exit {0 if cards else 2};; esac\n"
        )
        program.chmod(0o755)
        return bootstrap.find_gpus()

    monkeypatch.setenv("PATH", str(tmp_path))
    return with_gpus


@pytest.mark.parametrize(
    ("wish", "gpus", "expected"),
    [
        ("auto", ("580.65.06", "9.0"), ("2.15", None)),  # H100
        ("auto", ("595.58", "7.5"), ("2.15", None)),  # T4
        ("auto", ("575.57.08", "8.9"), ("2.14", "cu126")),  # RTX 4090
        ("auto", ("535.183.01", "8.0", "8.0"), ("2.14", "cu126")),  # A100
        ("auto", ("580.65.06", "7.0"), ("2.14", "cu126")),  # V100, which CUDA 13 dropped
        ("auto", ("570.133.07", "12.0"), ("2.11", "cu128")),  # RTX 5090, which CUDA 12.6 does not know
        ("auto", ("580.65.06", "6.1", "12.0"), ("2.15", None)),  # no build has both
        ("auto", ("550.54.15", "[N/A]"), ("2.14", "cu126")),
        ("2.11", ("580.65.06", "9.0"), ("2.11", None)),
        ("2.12.1", ("550.54.15", "9.0"), ("2.12.1", "cu126")),
        ("2.11+cu128", ("580.65.06", "9.0"), ("2.11", "cu128")),
    ],
)
def test_the_newest_build_that_runs_is_chosen(machine, wish, gpus, expected):
    assert bootstrap.choose_torch(wish, machine(*gpus)) == expected


def test_without_a_driver_that_works_the_tested_versions_are_installed(machine):
    for gpus in (bootstrap.find_gpus(), machine("NVIDIA-SMI has failed")):
        release, backend = bootstrap.choose_torch("auto", gpus)
        assert backend is None and f"\ntorch=={release}." in (ROOT / "constraints.txt").read_text()


def test_a_driver_that_is_too_old_for_all_gets_a_warning(machine, capsys):
    assert bootstrap.choose_torch("auto", machine("470.256.02")) == bootstrap.TESTED
    assert "driver 470" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("wish", "told"), [("2.15", "driver 550 .* Give TORCH=2.14"), ("2.9", "2.11 to 2.15"), ("new", "or auto")]
)
def test_a_release_that_cannot_run_is_refused_with_one_that_can(machine, wish, told):
    with pytest.raises(SystemExit, match=told):
        bootstrap.choose_torch(wish, machine("550.54.15", "9.0"))


def test_another_builds_packages_are_removed_but_not_the_users_own_build():
    others = {"nvidia-nccl-cu13": "2.30.7", "nvidia-ml-py": "13.0", "torchvision": "0.29.2", "numpy": "2.5"}
    older = bootstrap.Torch("2.14", "cu126")
    removed = ["nvidia-nccl-cu13", "torch", "torchvision"]
    assert bootstrap.leftovers(others | {"torch": "2.15.0"}, older, asked=False) == removed
    assert bootstrap.leftovers(others | {"torch": "2.14.1+cu126"}, older, asked=True) == []
    assert bootstrap.leftovers(others | {"torch": "2.14.1+cu126"}, bootstrap.TESTED, asked=False) == removed
    assert bootstrap.leftovers(others | {"torch": "2.15.0+xpu"}, bootstrap.TESTED, asked=False) == []


def test_the_releases_are_those_that_the_package_admits():
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (torch,) = (one for one in needs if one.name == "torch")
    assert set(torch.specifier.filter(f"2.{minor}" for minor in range(40))) == set(bootstrap.RELEASES)


def test_the_script_keeps_to_the_syntax_of_python_3_7():
    ast.parse((ROOT / "scripts/bootstrap.py").read_text(), feature_version=(3, 7))


@pytest.mark.slow
@pytest.mark.parametrize("release", bootstrap.RELEASES[1:])
def test_each_older_release_resolves_with_the_other_tested_versions(release, tmp_path):
    (tmp_path / "in.txt").write_text(bootstrap.constraints_for(bootstrap.Torch(release, None)))
    files = (ROOT / "pyproject.toml", "--constraint", tmp_path / "in.txt", "-o", tmp_path / "out.txt")
    installing.uv("pip", "compile", *files, "--extra", "dev", "--python", sys.executable)
    assert f"\ntorch=={release}." in (tmp_path / "out.txt").read_text()


def test_naming_a_torch_sets_up_a_finished_environment_again(tmp_path):
    inputs = ("pyproject.toml", "constraints.txt", "scripts/bootstrap.py", "src/embodia/version.py")
    for name in (*inputs, ".venv/.ready"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    def commands(*choice):
        make = ["make", "--dry-run", "--file", ROOT / "Makefile", "setup", *choice]
        return subprocess.check_output(make, cwd=tmp_path, text=True, env={"PATH": os.environ["PATH"]})

    assert "bootstrap.py" not in commands() and "bootstrap.py" in commands("TORCH=auto")
    assert ". .venv/bin/activate" in commands()
