import pickle
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from embodia.errors import InputError
from embodia.platform.storage import files, locks
from embodia.platform.storage.copies import local_copy
from embodia.platform.storage.files import Journal
from embodia.platform.storage.output import claim

pytestmark = pytest.mark.slow


def put(path, text):
    with files.replacing(path) as scratch:
        scratch.write_text(text)


@pytest.fixture(params=["tmp_path", "s3_path", "gs_path"])
def folder(request):
    return request.getfixturevalue(request.param) / "a [1]"


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)


def test_paths_behave_as_on_a_disk(folder):
    for name in ("run/step-1/a.json", "run/step-1/deep/b.json", "run/step-10/a.json", "run/c [2].txt"):
        put(folder / name, name)
    with pytest.raises(KeyError), files.replacing(folder / "run/step-1/a.json") as scratch:
        scratch.write_text("half")
        raise KeyError

    def found(pattern):
        return sorted(str(path.relative_to(folder)) for path in folder.glob(pattern))

    assert found("run/step-*") == ["run/step-1", "run/step-10"]
    assert found("*/*/a.json") == ["run/step-1/a.json", "run/step-10/a.json"]
    assert found("run/**/b.*") == ["run/step-1/deep/b.json"]
    assert found("none/*") == []
    assert pickle.loads(pickle.dumps(folder / "run/step-1/a.json")).read_text() == "run/step-1/a.json"
    copy = local_copy(files.existing(str(folder / "run/step-1"), "a step"))
    assert sorted(path.name for path in copy.rglob("*.json")) == ["a.json", "b.json"]
    put(folder / "run/c [2].txt", "new")
    assert local_copy(folder / "run/c [2].txt").read_text() == "new"

    files.move(folder / "run/c [2].txt", folder / "moved/d [3].txt")
    files.remove(folder / "run/step-1")
    files.remove(folder / "never")
    assert found("**/*.*") == ["moved/d [3].txt", "run/step-10/a.json"]
    assert not (folder / "run/step-1").exists()
    assert [path.name for path in (folder / "run").iterdir()] == ["step-10"]
    with pytest.raises(InputError, match="does not exist"):
        files.existing(str(folder / "run/step"), "a step")


@pytest.mark.parametrize("padding", [0, 6 << 20], ids=["small", "copied by the server"])
def test_a_journal_is_followed_while_it_grows(folder, padding):
    folder.mkdir(parents=True, exist_ok=True)
    writer, follower = Journal(folder / "rows.jsonl"), Journal(folder / "rows.jsonl")
    assert follower.unread() == []
    writer.append({"n": 0, "padding": "x" * padding})
    with ThreadPoolExecutor(1) as thread:
        appending, seen = thread.submit(lambda: [writer.append({"n": n}) for n in range(1, 6)]), []
        while not appending.done():
            seen += follower.unread()
            time.sleep(0.01)
    appending.result()
    assert [row["n"] for row in seen + follower.unread()] == list(range(6))
    writer.rewrite([])
    writer.append({"n": 9})
    assert writer.unread() == [{"n": 9}]


def test_a_folder_has_one_holder_and_one_request(s3_path, short_lease):
    with claim(str(s3_path), "train", {"lr": 1}) as out:
        put(out / "work", "done")
        with pytest.raises(InputError, match="Another command"), claim(s3_path, "train", {"lr": 1}):
            pass
    with pytest.raises(InputError, match="lr was 1"), claim(s3_path, "train", {"lr": 2}):
        pass
    with pytest.raises(InputError, match="did not make it"), claim(s3_path / "work", "train", {}):
        pass


def test_of_many_takers_one_wins(s3_path, short_lease):
    def take(_):
        try:
            with locks.hold(s3_path / "lock"):
                time.sleep(1.5)
        except locks.Taken:
            return False
        return True

    put(s3_path / "lock", "left by a killed holder")
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(take, range(4))) == 1


def test_a_killed_holder_lets_go(s3_path, short_lease):
    code = "import os, sys; from embodia.platform.storage import files, locks\n"
    code += "with locks.hold(files.location(sys.argv[1])): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code, str(s3_path / "lock")]).returncode == -9
    assert (s3_path / "lock").exists()
    with locks.hold(s3_path / "lock"):
        pass
    assert not (s3_path / "lock").exists()


def test_a_holder_that_was_replaced_stops(s3_path, short_lease):
    with pytest.raises(InputError, match="took over"), locks.hold(s3_path / "lock"):
        put(s3_path / "lock", "another's")
        for _ in range(200):
            time.sleep(0.05)
        pytest.fail("it went on")
    assert (s3_path / "lock").read_text() == "another's"


@pytest.mark.parametrize(
    ("variables", "url", "message"),
    [
        ({}, "s3://mistyped/a", "no bucket 'mistyped'"),
        ({}, "s3://me:hidden@embodia/a", "s3://BUCKET/FOLDER"),
        ({"AWS_SECRET_ACCESS_KEY": "hidden"}, None, "refuses the credentials"),
        ({"AWS_ACCESS_KEY_ID": "hidden"}, None, "refuses the credentials"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, None, "no credentials"),
        ({"AWS_ENDPOINT_URL": "http://me:hidden@127.0.0.1:{port}"}, None, r"127.0.0.1:\d+ does not answer"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:{port}"}, None, "http:// or https://"),
        ({"AWS_PROFILE": "mistyped"}, None, "AWS_PROFILE"),
    ],
)
def test_a_wrong_address_or_credential_gets_one_message(s3, monkeypatch, request, variables, url, message):
    forget_clients = type(files.location(s3).fs).clear_instance_cache  # each reads the variables once
    forget_clients()
    request.addfinalizer(forget_clients)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(port=deaf.getsockname()[1]))
        with pytest.raises(InputError, match=message) as raised:
            files.location(url or f"{s3}/a")
    assert "hidden" not in str(raised.value)
