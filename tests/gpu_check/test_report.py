"""The check's report and exit status, with small real processes as its steps."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from benchmarks.gpu_check import machine, steps
from benchmarks.gpu_check.outcomes import Outcome
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.runner import Runner
from benchmarks.gpu_check.steps import Step
from tests.support import ROOT, wait_until

GOOD = """print('a table'); print('{"ratios": {"droid": 1.75}, "mfu": 0.4321987}'); print('a late warning')"""
HANG = "import time; time.sleep(600)"


def script(name, code, part="timing", **options):
    return Step(name, part, ("-c", code), **options)


def run(folder, *chosen, seconds=600):
    report = Report(folder / "report.md", {"GPU": "some card"}, Outcome("passed"), chosen)
    Runner(folder, folder).all(chosen, seconds, report)
    return report.exit_status(), (folder / "report.md").read_text()


def row(text, step):
    """The function returns the result and the notes of a step, from the report's first table."""
    cells = next(line for line in text.splitlines() if line.startswith(f"| {step} |")).split("|")
    return cells[2].strip(), cells[4].strip()


def check(*arguments, **options):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, text=True, **options)


def test_a_good_run_shows_the_machine_and_the_figures(tmp_path):
    status, text = run(tmp_path, script("fast", GOOD))
    assert status == 0
    assert text.startswith("# Embodia's GPU check: passed\n")
    assert "- GPU: some card" in text
    assert "| fast | droid 1.75 | mfu 0.4322 |" in text


@pytest.mark.parametrize(
    ("code", "note", "shown"),
    [
        ("raise MemoryError('no room')", "Its exit status was 1.", "MemoryError: no room"),
        ("import os; os.write(1, b'\\xff bad'); os.kill(os.getpid(), 9)", "Signal 9 ended it.", "\ufffd bad"),
        ("print('only' + ' words')", "It gave no result.", "only words"),
        (f"{GOOD}; exit(4)", "Its exit status was 4.", "| bad | droid 1.75 |"),
    ],
)
def test_a_failure_shows_and_hides_no_other_step(tmp_path, code, note, shown):
    status, text = run(tmp_path, script("bad", code), script("off", "", skip="No GPU."), script("next", GOOD))
    assert (status, row(text, "bad"), row(text, "next")[0]) == (1, ("failed", note), "passed")
    assert "FAILED" in text and shown in text


@pytest.mark.parametrize(("ratio", "result"), [(0.98, "failed"), (1.1, "passed"), (1.3, "failed")])
def test_on_a_gpu_the_plans_memory_must_cover_the_peak_and_be_near_it(tmp_path, ratio, result):
    (real,) = (step for step in steps.choose(ROOT, steps.PARTS, True, False) if step.name == "true-size")
    code = f"import json; print(json.dumps({{'ratios': {{'memory': {ratio}}}}}))"
    _, text = run(tmp_path, replace(real, arguments=("-c", code)))
    assert row(text, "true-size")[0] == result


def test_a_skipped_step_is_no_pass(tmp_path):
    status, text = run(tmp_path, script("off", GOOD, skip="No GPU."), script("next", GOOD))
    assert (status, row(text, "off")) == (3, ("skipped", "No GPU."))
    assert "INCOMPLETE" in text


def test_a_hung_step_is_ended_with_its_workers_and_its_files(tmp_path):
    code = (
        "import os, signal, subprocess, tempfile; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
        f"print(subprocess.Popen(['sleep', '600']).pid, tempfile.mkdtemp()); {HANG}"
    )
    status, text = run(tmp_path, script("hung", code, share=0.02), script("next", GOOD), seconds=100)
    assert (status, row(text, "hung")) == (1, ("failed", "It reached its time limit."))
    assert row(text, "next")[0] == "passed"
    worker, folder = (tmp_path / "hung.log").read_text().split()
    assert not any(p.pid == int(worker) and p.status() != psutil.STATUS_ZOMBIE for p in psutil.process_iter())
    assert not os.access(folder, os.F_OK)


def test_each_part_has_its_own_limit(tmp_path):
    first = [script(name, HANG, "correctness") for name in ("hung", "late")]
    started = time.monotonic()
    _, text = run(tmp_path, *first, script("next", GOOD), seconds=3)
    assert time.monotonic() - started < 2 * 3
    assert row(text, "late") == ("skipped", "No time was left. Run it with --only late.")
    assert row(text, "next")[0] == "passed"


@pytest.mark.parametrize(
    ("body", "status", "expected"),
    [
        ("pass", 0, ("passed", "2 passed")),
        ("pytest.skip('no CUDA')", 3, ("skipped", "1 passed, 1 skipped")),
        ("assert 1 == 2", 1, ("failed", "Its exit status was 1. 1 passed, 1 failed")),
    ],
)
def test_each_gpu_test_is_found_and_listed(tmp_path, body, status, expected):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_cluster.py").write_text("import a_package_that_the_machine_lacks")
    mark = "@pytest.mark." + "gpu"  # in two pieces, or this file would count as holding GPU tests
    (tmp_path / "tests/test_card.py").write_text(
        f"import pytest\n{mark}\ndef test_a(): pass\n{mark}\ndef test_b(): {body}\ndef test_unmarked(): 1/0\n"
    )
    found, text = run(tmp_path, steps.choose(tmp_path, ["correctness"], gpu=True, rehearsal=False)[0])
    assert (found, row(text, "gpu-tests")) == (status, expected)
    assert "passed  test_a" in text


def test_without_a_gpu_only_a_rehearsal_can_pass():
    def skipped(**options):
        return [step.name for step in steps.choose(ROOT, steps.PARTS, **options) if step.skip]

    assert skipped(gpu=False, rehearsal=False) == ["gpu-tests", "simulator"]
    assert skipped(gpu=False, rehearsal=True) == skipped(gpu=True, rehearsal=False) == []


def test_the_steps_name_tests_and_benchmarks_that_exist():
    code = "".join((ROOT / file).read_text() for file in steps.files_with_gpu_tests(ROOT))
    assert all(f"def {name}(" in code for name in steps.CPU_TESTS)
    for step in [
        *steps.choose(ROOT, steps.PARTS, True, False),
        *steps.choose(ROOT, steps.PARTS, False, True),
    ]:
        assert step.kind == "tests" or (ROOT / f"{step.arguments[1].replace('.', '/')}.py").exists()


def test_a_card_that_torch_cannot_use_is_a_failure(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A10, 23028 MiB, 3 MiB, 535.104.05'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    outcome, facts = machine.examine(Runner(ROOT, tmp_path))
    assert outcome.status == "failed" and "torch cannot use" in outcome.summary
    described = machine.describe(facts)
    assert described["GPU and driver"] == "NVIDIA A10, 23028 MiB with 3 MiB in use, driver 535.104.05"
    assert described["Torch uses"] == "the CPU"


def test_with_a_broken_torch_and_an_interruption_there_is_still_a_report(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn is missing')")
    (tmp_path / "pytest.py").write_text(f"print('started'); {HANG}")
    log = tmp_path / "out/cpu-tests.log"
    with check("correctness", "--cpu", "--out", log.parent, env=os.environ | {"PYTHONPATH": tmp_path}) as one:
        wait_until(lambda: log.exists() and log.read_text(), one)
        (step,) = psutil.Process(one.pid).children()
        one.send_signal(signal.SIGTERM)
        assert one.wait(60) == 1
    text = (tmp_path / "out/correctness.md").read_text()
    assert "ImportError: libcudnn is missing" in text
    assert row(text, "true-size") == ("failed", "The check was stopped before this step ended.")
    assert not step.is_running()


@pytest.mark.parametrize(
    ("flags", "said"),
    [(["correctness", "--only", "droid"], "There is no step droid"), (["--minutes", "0"], "above 0")],
)
def test_a_wrong_flag_is_refused(tmp_path, flags, said):
    with check(*flags, "--out", tmp_path, stderr=subprocess.PIPE) as process:
        assert said in process.communicate()[1]
    assert process.returncode == 2
