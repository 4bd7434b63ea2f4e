from pathlib import Path

import pytest

from embodia.errors import InputError
from embodia.platform.storage.output import claim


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
