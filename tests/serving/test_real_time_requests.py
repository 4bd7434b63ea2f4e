"""Whole chunks, JPEG pictures, limits, warnings and TLS, over a real connection."""

import io
import shutil
import subprocess

import cv2
import numpy as np
import pytest
from PIL import Image

from embodia.embodiment import Observation, Situation
from embodia.errors import InputError
from embodia.policies import chunks
from embodia.policies.profile import Columns, Profile
from embodia.policies.remote import client
from embodia.realtime.limits import Limits, LimitSettings
from embodia.serving import access
from tests.serving.served import DROID, serving

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # openpi's use of websockets

ORANGE = np.full((32, 48, 3), (240, 120, 20), np.uint8)
PICTURES = {camera.name: ORANGE for camera in DROID.cameras}
REQUEST = {"prompt": "wave", "observation/state": np.zeros(8)} | {
    f"observation/{name}": ORANGE for name in PICTURES
}
WRIST = "observation/wrist_image_left"
SITUATION = Situation(
    "wave", [Observation(PICTURES, np.zeros(8, np.float32))], 0, 0, np.ones((3, 8)), delay=2
)
COLUMNS = Columns(names=tuple("abcdefgh"), low=(0,) * 8, high=(0.012,) * 8)
PROFILE = Profile(state=COLUMNS, action=COLUMNS, max_step=(0.005,) * 8)


@pytest.fixture(scope="module")
def policy():
    with serving(DROID, profile=PROFILE) as policy:
        yield policy


def jpeg(width, height):
    file = io.BytesIO()
    Image.new("L", (width, height)).save(file, "JPEG")
    return file.getvalue()


def test_the_metadata_keeps_the_released_map_and_adds_lengths_names_and_ranges(policy):
    metadata = policy.connect().get_server_metadata()
    assert list(metadata["embodia"]) == ["version", "identity", "step", "embodiment", "past"]
    assert (metadata["chunk_length"], metadata["executed_length"]) == (32, 4)
    assert metadata["profile"]["action"] == {"names": [*"abcdefgh"], "low": [0] * 8, "high": [0.012] * 8}


def test_a_reply_has_the_executed_actions_unless_the_whole_chunk_is_asked_for(policy):
    assert policy.infer(REQUEST)["actions"].tolist() == policy.chunk[:4].tolist()
    asking = REQUEST | {"whole_chunk": True, "previous_actions": np.zeros((0, 8))}
    assert policy.infer(asking)["actions"].tolist() == policy.chunk.tolist()
    assert policy.told[-1].previous_actions is None


def test_our_client_asks_for_whole_chunks_with_the_playing_one_and_jpeg_pictures(policy):
    remote = client.RemotePolicy(client.describe(f"ws://127.0.0.1:{policy.port}", None), jpeg=True)
    assert (chunks.chunk_length(remote), chunks.executed_length(remote)) == (32, 4)
    assert remote.act(0, [SITUATION]).shape == (1, 4, 8)
    assert chunks.whole_chunks(remote, 0, [SITUATION]).shape == (1, 32, 8)
    assert (policy.told[-1].previous_actions.tolist(), policy.told[-1].delay) == ([[1] * 8] * 3, 2)
    assert policy.seen.pictures["wrist_image_left"].astype(int) == pytest.approx(ORANGE, abs=3)
    assert remote.infer(REQUEST).shape == (4, 8)


@pytest.mark.parametrize("as_sent", [np.asarray, bytes])
def test_opencvs_jpeg_arrives_as_rgb(policy, as_sent):
    _, file = cv2.imencode(".jpg", ORANGE[..., ::-1])
    policy.infer(REQUEST | {WRIST: as_sent(file)})
    assert policy.seen.pictures["wrist_image_left"].astype(int) == pytest.approx(ORANGE, abs=3)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        (WRIST, b"no picture", "neither JPEG nor PNG"),
        (WRIST, jpeg(256, 256)[:-200], "truncated"),
        (WRIST, jpeg(8200, 8), "8192 a side"),
        (WRIST, jpeg(4000, 4000), "32 MiB"),
        ("previous_actions", np.zeros((3, 7)), r"\(steps, 8\)"),
        ("previous_actions", np.full((3, 8), np.inf), "not finite"),
        ("delay", -1, "whole number"),
        ("whole_chunk", "no", "true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_refused_with_its_key(policy, key, value, cause):
    with pytest.raises(RuntimeError, match=f"'{key}' .*{cause}"):
        policy.infer(REQUEST | {key: value})


def test_a_client_that_skips_rows_takes_over_the_servers_limits():
    tighter = Limits(DROID, PROFILE, LimitSettings(max_step=0.001))
    with serving(DROID, profile=PROFILE, limits=tighter) as policy:
        served = client.describe(f"ws://127.0.0.1:{policy.port}", None)
    assert Limits(DROID, served.profile).max_step == pytest.approx([0.001] * 8)


def test_limits_apply_to_a_reply_and_never_hide_an_infinite_action():
    with serving(DROID, profile=PROFILE, limits=Limits(DROID, PROFILE)) as policy:
        assert policy.infer(REQUEST)["actions"][:, 0] == pytest.approx([0, 0.005, 0.01, 0.012])
        policy.chunk[1, 0] = np.inf
        with pytest.raises(RuntimeError, match="not finite"):
            policy.infer(REQUEST)


def test_a_warning_goes_once_to_the_client_and_to_the_log(policy, capsys):
    robot = policy.connect()
    assert "warnings" not in robot.infer(REQUEST)
    moved = {f"observation/{name}": ORANGE + 1 for name in PICTURES}
    in_degrees = REQUEST | moved | {"observation/state": np.full(8, 90.0)}
    [warning] = robot.infer(in_degrees)["warnings"]
    assert "a is 90, against 0 to 0.012" in warning
    assert "warnings" not in robot.infer(in_degrees)
    assert capsys.readouterr().err.count(warning) == 1


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder with a private authority, and a certificate for 127.0.0.1 that it signed."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    folder = tmp_path_factory.mktemp("pem")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for command in (
        f"{new} -subj /CN=lab -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem",
        f"{new} -subj /CN=box -addext subjectAltName=IP:127.0.0.1 -CA ca.pem -CAkey ca.key "
        "-keyout box.key -out box.pem",
        "openssl pkey -in box.key -aes128 -passout pass:sesame -out locked.key",
    ):
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def test_our_client_reaches_a_server_over_tls_only_if_it_trusts_its_authority(pem, monkeypatch):
    with serving(DROID, tls=access.tls_context(pem / "box.pem", pem / "box.key")) as policy:
        address = f"wss://127.0.0.1:{policy.port}"
        with pytest.raises(InputError, match=r"not trusted.*EMBODIA_CA_FILE"):
            client.describe(address, None)
        with pytest.raises(InputError, match="needs wss://"):
            client.describe(address.replace("wss", "ws"), None)
        monkeypatch.setenv("EMBODIA_CA_FILE", str(pem / "ca.pem"))
        assert client.RemotePolicy(client.describe(address, None)).act(0, [SITUATION]).shape == (1, 4, 8)
        with pytest.raises(InputError, match="mismatch"):
            client.describe(address.replace("127.0.0.1", "localhost"), None)


@pytest.mark.parametrize(
    ("key", "cause"),
    [("ca.key", "its own private key"), ("locked.key", "needs a password"), ("gone", "not a file")],
)
def test_a_key_that_cannot_be_used_is_refused(pem, key, cause):
    with pytest.raises(InputError, match=cause):
        access.tls_context(pem / "box.pem", pem / key)
