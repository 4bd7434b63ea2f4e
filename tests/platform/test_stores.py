"""Google Cloud Storage, S3 stores without conditional writes, and the cache of downloaded models."""

import http.client
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embodia import checkpoints
from embodia.datasets.dataset import Dataset
from embodia.errors import InputError, Unreachable
from embodia.platform.cluster import ray_train
from embodia.platform.storage import Source, copies, files, locks
from tests import support
from tests.datasets.helpers import contents, convert, number_in, write_aloha
from tests.web import QuietHandler, serving

pytestmark = pytest.mark.slow


class Proxy(QuietHandler):
    """This passes requests on to the S3 server. Like Alibaba's OSS, it knows no conditions or checksums."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        body = self.body()
        headers = {name.lower(): value for name, value in self.headers.items()}
        has_condition = self.command == "PUT" and {"if-match", "if-none-match"} & headers.keys()
        if self.server.failures:
            return self.refuse(*self.server.failures.pop())
        if any("checksum" in name for name in headers) or (has_condition and self.server.refuses_conditions):
            return self.refuse(400, "NotImplemented")
        kept = ("range", "x-amz-meta-holder", "x-amz-copy-source")
        passed = {name: headers[name] for name in kept if name in headers}
        request = AWSRequest(self.command, self.server.target + self.path, passed, body)
        keys = Credentials(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
        S3SigV4Auth(keys, "s3", "us-east-1").add_auth(request)
        connection = http.client.HTTPConnection(self.server.target.removeprefix("http://"))
        connection.request(self.command, self.path, body, dict(request.headers))
        response = connection.getresponse()
        data = response.read()
        connection.close()
        self.send_response(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("transfer-encoding", "content-length", "date", "server"):
                self.send_header(name, value)
        self.send_header("Content-Length", response.getheader("Content-Length", str(len(data))))
        self.end_headers()
        return self.wfile.write(data)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def refuse(self, status, code):
        self.answer(f"<Error><Code>{code}</Code><Message>-</Message></Error>".encode(), "text/xml", status)


@pytest.fixture
def proxy(s3_path, monkeypatch):
    forget_clients = type(s3_path.fs).clear_instance_cache  # each reads the variables once
    (s3_path / "first").write_bytes(b"data")  # SeaweedFS may take longer than a lease over its first write
    with serving(Proxy) as server:
        server.target = os.environ["AWS_ENDPOINT_URL"]
        server.refuses_conditions = True
        server.failures = []
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        forget_clients()
        server.path = files.location(str(s3_path))
        yield server
    forget_clients()


@pytest.fixture(params=["gcs", "refuses conditions", "ignores conditions"])
def bucket(request, monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.3)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 4.0)
    if request.param == "gcs":
        return request.getfixturevalue("gs_path")
    proxy = request.getfixturevalue("proxy")
    proxy.refuses_conditions = request.param == "refuses conditions"
    return proxy.path


def test_from_a_bucket_to_a_bucket_is_as_on_a_disk(bucket, tmp_path):
    for name in ("day_1/episode.hdf5", "day_2/episode.hdf5"):
        write_aloha(tmp_path / "aloha" / name, seed=len(list(tmp_path.glob("aloha/*"))))
        files.upload(tmp_path / "aloha" / name, bucket / "aloha" / name)
    source = str(bucket / "aloha")
    assert convert(source, str(bucket / "out"), limit=1).summary["episodes"] == 1
    assert contents(convert(source, str(bucket / "out")).out) == contents(
        convert(source, tmp_path / "out").out
    )
    assert convert(source, str(bucket / "out")).reused
    pictures = np.empty((3, 32, 48, 3), np.uint8)
    Dataset(str(bucket / "out")).decode("cam_high", 1, 2, pictures)
    assert list(map(number_in, pictures)) == [2, 3, 4]


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_of_many_takers_one_wins(bucket, is_abandoned):
    others_are_done = threading.Barrier(4, timeout=120)

    def take(_):
        try:
            with locks.hold(bucket / "lock"):
                others_are_done.wait()
        except locks.Taken:
            others_are_done.wait()
            return False
        return True

    if is_abandoned:
        (bucket / "lock").write_bytes(b"left by a killed holder")
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(take, range(4))) == 1
    assert not (bucket / "lock").exists()


def test_a_taker_that_was_killed_holds_no_one_up_for_long(bucket):
    (bucket / "lock.takers/killed").write_bytes(b"")
    with locks.hold(bucket / "lock"):
        assert files.objects(bucket / "lock.takers") == {}


def test_a_late_write_of_the_lease_is_refused_by_gcs(gs_path):
    lease = gs_path / "lock"
    lease.write_if(None, b"first", {})
    first = lease.head().version
    lease.write_if(first, b"second", {})
    for version in (None, first):
        with pytest.raises(OSError):
            lease.write_if(version, b"late", {})
    assert lease.read_bytes() == b"second"


def test_a_holder_that_was_replaced_stops(bucket):
    with pytest.raises(InputError, match="took over"), locks.hold(bucket / "lock"):
        for _ in range(200):
            (bucket / "lock").write_bytes(b"another's")
            time.sleep(0.1)
        pytest.fail("it went on")


def test_oss_gets_the_bucket_in_the_host_name(monkeypatch):
    from embodia.platform.storage import s3

    monkeypatch.setattr(s3, "endpoint", lambda: "https://oss-cn-hangzhou.aliyuncs.com")
    assert s3._client_settings()["s3"] == {"addressing_style": "virtual"}


def test_a_failing_s3_server_is_not_taken_for_a_missing_file(proxy, monkeypatch):
    monkeypatch.setattr("embodia.platform.storage.network.FIRST_WAIT_SECONDS", 0.001)
    (proxy.path / "a").write_bytes(b"text")
    source = Source(str(proxy.path))
    proxy.failures = [(503, "ServiceUnavailable"), (500, "InternalError"), (429, "TooManyRequests")]
    assert source.read("a") == b"text"
    proxy.failures = [(503, "ServiceUnavailable")] * 100
    with pytest.raises(Unreachable, match="answers 503"):
        source.exists("b")
    with pytest.raises(ConnectionError, match="answers 503"):
        (proxy.path / "a").is_file()
    with pytest.raises(ConnectionError, match="answers 503"):
        list(proxy.path.glob("*"))


def test_gcs_retries_and_names_what_is_wrong(gcs, gs_path):
    (gs_path / "a").write_bytes(b"text")
    gcs.failures = [503]
    assert (gs_path / "a").read_bytes() == b"text"
    for status in (401, 403):
        gcs.failures = [status]
        with pytest.raises(InputError, match=r"refuses the credentials.*gcloud auth"):
            files.location(str(gs_path))
    with pytest.raises(InputError, match="no bucket 'mistyped'"):
        files.location("gs://mistyped/a")


def test_a_run_in_gcs_resumes(gs_path, one_rank, trained, models, droid):
    for steps in (2, 4):
        support.train(support.job(gs_path, models["qwen"], [droid], steps=steps, save_every=2))
    np.testing.assert_allclose(support.metrics(gs_path), support.metrics(trained), atol=1e-4)
    assert [checkpoint.seems_intact for checkpoint in checkpoints.of_run(gs_path)] == [True, True]


def test_ray_train_can_keep_its_files_in_gcs(gs_path):
    options = pickle.loads(pickle.dumps(ray_train._storage_options(gs_path / "ray")))
    store = options["storage_filesystem"]
    store.create_dir(options["storage_path"])
    with store.open_output_stream(f"{options['storage_path']}/marker") as file:
        file.write(b"here")
    assert (gs_path / "ray/marker").read_bytes() == b"here"


def test_the_oldest_copy_that_is_not_in_use_makes_room(gs_path, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path))
    monkeypatch.setenv("EMBODIA_CACHE_GB", "0.0000035")  # for three of the models
    monkeypatch.setattr(copies, "_IN_USE_BY_A_PROCESS", 1)
    for name in "abcd":
        (gs_path / name / "weights").write_bytes(bytes(1000))
    code = "import sys; from embodia.platform.storage import copies, files\n"
    code += "print(copies.local_copy(files.location(sys.argv[1])), flush=True); input()"
    command = [sys.executable, "-c", code, str(gs_path / "a")]

    def kept():
        return "".join(sorted(path.parent.name for path in tmp_path.rglob("weights")))

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        for name in "bcbd":
            copies.local_copy(gs_path / name)
        assert kept() == "abd"
        user.communicate(b"\n")
    copies.local_copy(gs_path / "c")
    assert kept() == "bcd"
