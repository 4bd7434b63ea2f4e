"""An S3-compatible server for tests: SeaweedFS. Run as a module, this installs it from conda-forge."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path
from unittest import mock

import pytest

BUCKET = "embodia"
PREFIX = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "embodia/seaweedfs"
WEED = PREFIX / "bin/weed"
_KEY, _SECRET = "key-for-tests", "secret-for-tests"


def require():
    if not WEED.exists():
        pytest.skip("SeaweedFS is not installed: `make seaweedfs` does that")


@contextlib.contextmanager
def serving(folder, address="127.0.0.1"):
    """Runs a server with an empty BUCKET, and yields the environment variables that lead to it.

    Only its S3 gateway binds `address`. The rest stays on loopback.
    """
    require()
    folder.mkdir(parents=True, exist_ok=True)
    user = {"name": "tests", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "master.telemetry": "false",
        "master.raftHashicorp": "true",  # elects itself in a second or two, not in fifteen
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 64,
        "volume.minFreeSpace": "100MiB",
        "s3.ip.bind": address,
        "s3.port.iceberg": 0,
        "s3.config": folder / "users.json",
    }
    variables = {
        "AWS_ENDPOINT_URL": f"http://{address}:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    command = [WEED, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log").open("w") as log:
        one_volume = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # the second would hold writes up for 15 s
        server = subprocess.Popen(command, cwd=folder, env=os.environ | one_volume, stdout=log, stderr=log)
    try:
        _make_bucket(server, variables, folder / "log")
        yield variables
    finally:
        server.kill()
        server.wait()
        for port in ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _make_bucket(server, variables, log):
    import botocore.config
    import botocore.exceptions
    import botocore.session

    with mock.patch.dict(os.environ, variables):
        config = botocore.config.Config(retries={"total_max_attempts": 1})
        client = botocore.session.Session().create_client(
            "s3", endpoint_url=variables["AWS_ENDPOINT_URL"], config=config
        )
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(1 << 16))  # once a volume has joined
            client.delete_object(Bucket=BUCKET, Key="ready")
            return
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The URL of a bucket. This process and its children have the variables that lead to it."""
    with serving(tmp_path_factory.mktemp("s3")) as variables, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        yield f"s3://{BUCKET}"


@pytest.fixture
def s3_path(s3):
    """Like `tmp_path`: a folder in the bucket, with a name that careless code would take for a pattern."""
    from embodia.platform.storage.files import location

    return location(f"{s3}/{uuid.uuid4().hex[:8]} [数据]")


def install():
    tool = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if tool and not WEED.exists():
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run([tool, "create", "-y", "-q", *channel, "-p", PREFIX, "seaweedfs=4.18"], check=False)
    if not WEED.exists():
        print("SeaweedFS could not be installed with micromamba, so tests of S3 will skip.", file=sys.stderr)


if __name__ == "__main__":
    install()
