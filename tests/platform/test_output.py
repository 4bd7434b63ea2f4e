"""An output folder belongs to one request, and has one writer at a time."""

import contextlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from embodia.errors import InputError
from embodia.platform.storage import locks
from embodia.platform.storage.output import claim

_WORKER = """
import ctypes, pickle, sys, time
from embodia.platform.storage import locks
locks.RENEW_SECONDS = 0.1
with locks.writing_under(pickle.load(sys.stdin.buffer)):
    print(flush=True)
    time.sleep(600) if sys.argv[1] == "works" else ctypes.PyDLL(None).sleep(600)
"""


def make(out, stage="train", **request):
    with claim(out, stage, request) as folder:
        (folder / "work").write_text("done")


def test_a_folder_is_bound_to_its_request(tmp_path):
    make(tmp_path, optimizer={"lr": 1})
    make(tmp_path, optimizer={"lr": 1})
    with pytest.raises(InputError, match=r"optimizer.lr was 1, and is now 2"):
        make(tmp_path, optimizer={"lr": 2})
    with pytest.raises(InputError, match="the output of `embodia train`"):
        make(tmp_path, "eval")


def test_a_refused_attempt_does_not_bind_it(tmp_path):
    with pytest.raises(InputError), claim(tmp_path, "train", {"model": "mistyped"}):
        raise InputError
    make(tmp_path, model="tiny")
    assert (tmp_path / "work").exists()


def test_a_users_files_are_never_written_over(tmp_path):
    (tmp_path / "work").write_text("mine")
    for out in (tmp_path, tmp_path / "work", tmp_path / "work/below"):
        with pytest.raises(InputError, match="Choose"):
            make(out)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("work", "mine")]


def test_two_commands_cannot_share_a_folder(tmp_path):
    with claim(tmp_path, "train", {}), pytest.raises(InputError, match="Another command"):
        make(tmp_path)


def test_logs_alone_do_not_bind_it(tmp_path):
    for batch in (64, 32):
        with claim(tmp_path, "train", {"batch": batch}, work="checkpoints"):
            (tmp_path / "metrics.jsonl").touch()
    (tmp_path / "checkpoints").mkdir()
    with (
        pytest.raises(InputError, match="batch was 32"),
        claim(tmp_path, "train", {"batch": 16}, work="checkpoints"),
    ):
        pass


def test_a_full_disk_is_told_in_any_stage(tmp_path):
    with pytest.raises(InputError, match=r"No space left.*same command"), claim(tmp_path, "imagine", {}):
        Path("/dev/full").write_bytes(b"an episode")


@contextlib.contextmanager
def worker_of_this_command(conduct):
    """Yield a process that writes under the present claim: it "works", or it "holds the GIL"."""
    command = [sys.executable, "-c", _WORKER, conduct]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        try:
            pickle.dump(locks.current_permit(), worker.stdin)
            worker.stdin.close()
            assert worker.stdout.readline()
            yield worker
        finally:
            worker.kill()


def test_a_survivor_has_ended_before_the_next_command_starts(tmp_path):
    with contextlib.ExitStack() as stack:
        with claim(tmp_path, "train", {}):
            survivor = stack.enter_context(worker_of_this_command("works"))
        with claim(tmp_path, "train", {}):
            assert survivor.wait(1) == -9


def test_a_survivor_that_cannot_end_keeps_the_next_command_out(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "SURVIVOR_SECONDS", 0.5)
    with contextlib.ExitStack() as stack:
        with claim(tmp_path, "train", {}):
            stack.enter_context(worker_of_this_command("holds the GIL"))
        with pytest.raises(InputError, match="Workers of a command that was killed"):
            make(tmp_path)
    make(tmp_path)


@pytest.mark.parametrize("place", ["tmp_path", "s3_path"])
@pytest.mark.slow
def test_a_job_that_was_queued_for_an_earlier_command_does_not_start(place, request):
    out = request.getfixturevalue(place)
    with claim(out, "train", {}):
        permit = locks.current_permit()
    with claim(out, "train", {}), pytest.raises(InputError, match="took over"), locks.writing_under(permit):
        pytest.fail("it started")


def test_in_s3_a_survivor_ends_while_the_next_command_takes_the_lease(s3_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    with contextlib.ExitStack() as stack:
        with monkeypatch.context() as killed:  # its lease is neither renewed nor removed
            killed.setattr(locks._Lease, "_renew", lambda _: None)
            killed.setattr(locks._Lease, "__exit__", lambda *_: None)
            with claim(s3_path, "train", {}):
                survivor = stack.enter_context(worker_of_this_command("works"))
        assert survivor.poll() is None
        with claim(s3_path, "train", {}):
            assert survivor.poll() == -9
