"""Two Ray nodes in network namespaces that lead nowhere else. Run as a module, this is `ray start`."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT

ADDRESSES = ("192.0.2.1", "192.0.2.2")
_OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray asks for the route to a public address
    "RAY_worker_niceness": "0",
}


class Node:
    """It has its own network, hosts file and home. The other node's home is hidden from it."""

    def __init__(self, scratch, number):
        self.address, self.home, self.variables = ADDRESSES[number], scratch / str(number), {}
        hidden = scratch / str(1 - number)
        script = 'mount --bind "$0" /etc/hosts; mount -t tmpfs none "$1"; ip link set lo up; echo; exec cat'
        command = ["unshare", "--net", "--mount", "sh", "-ec", script, scratch / "hosts", hidden]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self.holder.stdout.readline():
            pytest.skip("network namespaces cannot be made here")
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks clouds where it runs

    def popen(self, *command, **options):
        environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
        environment |= _OFFLINE | self.variables | {"HOME": str(self.home), "EMBODIA_HOME": str(self.home)}
        environment.setdefault("XDG_CACHE_HOME", str(Path("~/.cache").expanduser()))
        enter = ["nsenter", "--target", self.holder.pid, "--net", "--mount", f"--wd={ROOT}"]
        return subprocess.Popen(list(map(str, [*enter, *command])), env=environment, text=True, **options)

    def run(self, *command, timeout=600):
        process = self.popen(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        printed, messages = process.communicate(timeout=timeout)
        assert process.returncode == 0, messages
        return printed

    def start_ray(self):
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self.home.parent}/ray"]
        role = head if self.address == ADDRESSES[0] else [f"--address={ADDRESSES[0]}:6379"]
        sizes = ["--num-cpus=1", "--object-store-memory=200000000"]
        command = [sys.executable, "-m", "tests.nodes", *role, *sizes, f"--node-ip-address={self.address}"]
        with (self.home / "log").open("w") as log:
            status = self.popen(*command, stdout=log, stderr=log).wait(300)
        assert status == 0, (self.home / "log").read_text()

    def kill(self):
        """Every process that was started in it, at once. Its address stays, as a crashed host's link does."""
        network = Path(f"/proc/{self.holder.pid}/ns/net").readlink()
        for _ in range(2):
            for process in psutil.process_iter():
                with contextlib.suppress(OSError, psutil.Error):
                    if (
                        process.pid != self.holder.pid
                        and Path(f"/proc/{process.pid}/ns/net").readlink() == network
                    ):
                        process.kill()
            time.sleep(0.2)


@contextlib.contextmanager
def two_nodes():
    """Linked, with nothing running in them yet."""
    if os.geteuid() or not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("this needs root, unshare, nsenter and ip")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as stack:
        scratch, nodes = Path(folder), []
        names = [f"127.0.0.1 localhost {os.uname().nodename}"]
        names += [
            f"{form}{address} node-{i}" for i, address in enumerate(ADDRESSES) for form in ("", "::ffff:")
        ]
        (scratch / "hosts").write_text("\n".join(names) + "\n")
        for number in range(2):
            (scratch / str(number)).mkdir()
        variables = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_ADDRESS": f"{ADDRESSES[0]}:6379"}
        for number in range(2):
            nodes.append(Node(scratch, number))
            nodes[-1].variables = variables
            stack.callback(nodes[-1].holder.communicate)
            stack.callback(nodes[-1].kill)
        nodes[0].run(
            "ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", nodes[1].holder.pid
        )
        for node in nodes:
            node.run("sh", "-ec", f"ip address add {node.address}/24 dev wire; ip link set wire up")
        yield nodes


if __name__ == "__main__":
    from ray._private import ray_constants, services
    from ray.scripts import scripts

    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda *_, **__: sys.argv[-1].partition("=")[2]
    scripts.start(sys.argv[1:])
