"""The kit, unpacked and run as on the machine that it is made for, but on the CPU."""

import ast
import contextlib
import os
import re
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu_check import kit, steps
from tests import installing
from tests.support import ROOT

OFFLINE = ("unshare", "--net", "--map-root-user", "sh", "-ec", 'ip link set lo up; exec "$@"', "offline")


def names(file):
    return {line.partition("==")[0] for line in file.read_text().splitlines() if not line.startswith("#")}


def with_dependencies(packages):
    found, waiting = set(), list(packages)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found:
            found.add(name)
            with contextlib.suppress(metadata.PackageNotFoundError):
                needs = map(Requirement, metadata.requires(name) or ())
                waiting += [need.name for need in needs if not need.marker]
    return found


def imported_at_the_top(modules):
    """Return the outside packages that importing these modules of ours imports."""
    seen, outside, waiting = set(), set(), list(modules)
    while waiting:
        module = waiting.pop()
        package, path = module.partition(".")[0], module.replace(".", "/")
        if package not in ("embodia", "tests", "benchmarks"):
            outside.add(package)
        elif module not in seen:
            seen.add(module)
            waiting.append(module.rpartition(".")[0] or module)
            root = ROOT / "src" if package == "embodia" else ROOT
            for file in filter(Path.exists, (root / f"{path}.py", root / path / "__init__.py")):
                for node in ast.parse(file.read_text()).body:
                    if isinstance(node, ast.Import | ast.ImportFrom):
                        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                        waiting += [prefix + alias.name for alias in node.names]
    return outside


def test_all_that_the_kit_brings_has_a_tested_version():
    assert names(kit.HERE / "brought.txt") <= names(ROOT / "constraints.txt")


def test_the_kit_has_all_that_its_steps_import():
    """`make test-kit` would show a missing package too, but only after minutes."""
    present = with_dependencies(names(kit.HERE / "expected.txt")) | names(kit.HERE / "brought.txt")
    tests = [file for file in steps.files_with_gpu_tests(ROOT) if not file.startswith(steps.SIMULATOR_TESTS)]
    modules = ["tests.conftest", *(file.removesuffix(".py").replace("/", ".") for file in tests)]
    modules += [f"benchmarks.{name}" for name in ("true_size", "train", "loader", "gpu_check.traced_train")]
    providers = metadata.packages_distributions()
    needed = imported_at_the_top(modules) - sys.stdlib_module_names
    assert {"torch", "av"} <= needed
    assert {name for name in needed if present.isdisjoint(map(canonicalize_name, providers[name]))} == set()


def test_an_archive_over_the_limit_is_refused_and_not_left(tmp_path):
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/noise").write_bytes(os.urandom(2**21))
    with pytest.raises(SystemExit, match=r"takes 2\.0 MiB, and may take only 1\."):
        kit.pack(tmp_path / "kit", tmp_path / "kit.tar.gz", most_bytes=2**20)
    assert [path.name for path in tmp_path.iterdir()] == ["kit"]


def test_the_script_refuses_a_python_that_does_not_suit():
    environment = os.environ | {"PYTHON": "false"}
    found = subprocess.run(["sh", kit.HERE / "check.sh"], env=environment, capture_output=True, check=False)
    assert found.returncode == 2 and b"needs Python 3.12" in found.stderr


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """The folder holds a fresh environment with only what the kit expects, and the unpacked kit."""
    if subprocess.run(["sh", "-c", '"$@"', "-", *OFFLINE, "true"], check=False).returncode:
        pytest.skip("network namespaces cannot be made here")
    folder = tmp_path_factory.mktemp("machine")
    installing.uv("venv", "--python", sys.executable, folder / "env")
    installing.uv("pip", "install", "--python", folder / "env", "--requirement", kit.HERE / "expected.txt")
    # A dependency may have pulled in a package that the real machine has only from the kit.
    brought = sorted(names(kit.HERE / "brought.txt"))
    installing.uv("pip", "uninstall", "--python", folder / "env", *brought)
    subprocess.run([sys.executable, "-m", "benchmarks.gpu_check.kit", "--out", folder], cwd=ROOT, check=True)
    with tarfile.open(folder / "embodia-gpu-kit.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.slow
def test_the_kit_is_small_and_the_machine_is_bare(machine):
    assert (machine / "embodia-gpu-kit.tar.gz").stat().st_size <= 60 * 2**20
    for absent in ("ray", "mlflow", "mani_skill", "torchcodec"):
        assert not [*machine.glob(f"env/lib/*/site-packages/{absent}"), *machine.glob(f"*/site/{absent}")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "passed", "ratios"),
    [
        ("correctness", ["cpu-tests", "true-size"], ["memory"]),
        (
            "timing",
            ["step-time", "libero", "droid", "inference", "loader"],
            ["libero", "memory", "droid", "inference", "shuffled"],
        ),
    ],
    ids=["correctness", "timing"],
)
def test_each_part_passes_without_a_network(machine, part, passed, ratios):
    environment = {"PATH": os.environ["PATH"], "HOME": machine, "PYTHON": machine / "env/bin/python"}
    command = [*OFFLINE, "embodia-gpu-kit/check", part, "--cpu"]
    found = subprocess.run(command, cwd=machine, env=environment, check=False)
    report = (machine / f"runs/gpu-check/{part}.md").read_text()
    assert found.returncode == 0, report
    assert re.findall(r"^\| (\S+) \| passed \|", report, re.M) == ["machine", *passed]
    assert "torch 2.11.0" in report and "says nothing about a GPU" in report
    assert all(re.search(rf"\b{name} \d", report) for name in ratios)
    assert ("decodes with PyAV" in report) == (part == "timing")
