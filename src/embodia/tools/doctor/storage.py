"""This module probes what storing data takes: video codecs, a folder with file locks, S3 and free space."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from embodia.errors import InputError
from embodia.platform.storage import locks
from embodia.platform.storage.files import home, write_json

_GIB = 2**30
_MIN_FREE_BYTES = 2 * _GIB
_S3_TIMEOUT_SECONDS = 10
_DECODERS = ("h264", "hevc", "libdav1d", "mjpeg", "png")
_ENCODER = "libx264"
_COLOUR_TOLERANCE = 8  # levels out of 255


def probe_codecs() -> str:
    """Check that PyAV has every codec, and that a video comes back as it was written."""
    import av
    import numpy as np

    from embodia.datasets.video import encoding

    missing = [name for name in (*_DECODERS, _ENCODER) if name not in av.codecs_available]
    if missing:
        raise RuntimeError(f"PyAV lacks {', '.join(missing)}")
    pictures = np.stack([np.full((32, 32, 3), shade, np.uint8) for shade in (40, 120, 200)])
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "probe.mp4")
        encoding.encode(file, pictures, fps=10)
        with av.open(str(file)) as container:
            decoded = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    if not np.allclose(decoded, pictures, atol=_COLOUR_TOLERANCE):
        raise RuntimeError("a video came back with other colours")
    return "H.264 is written and read back, and HEVC, AV1, JPEG and PNG have decoders."


def probe_storage() -> str:
    """Write a file under a lock in EMBODIA_HOME, and try S3 if an endpoint is set."""
    from embodia.platform.storage import s3

    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home()) as folder, locks.hold(Path(folder, "lock")):
        write_json(Path(folder, "probe.json"), {})
    endpoint = s3.endpoint()
    if not endpoint:
        return f"{home()} takes files and locks. S3 was not tried, as AWS_ENDPOINT_URL is not set."
    return f"{home()} takes files and locks. {_probe_s3(endpoint)}"


def _probe_s3(endpoint: str) -> str:
    """List the endpoint's buckets, once, to see whether it answers and takes the credentials."""
    import botocore.session
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # without keys, it would ask a cloud's address for some
    no_retries: Any = {"total_max_attempts": 1}
    config = Config(connect_timeout=_S3_TIMEOUT_SECONDS, read_timeout=_S3_TIMEOUT_SECONDS, retries=no_retries)
    advice = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
    try:
        botocore.session.Session().create_client("s3", endpoint_url=endpoint, config=config).list_buckets()
    except NoCredentialsError as error:
        raise InputError(f"There are no credentials for {endpoint}. {advice}") from error
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        if code != "AccessDenied":
            raise InputError(f"{endpoint} refuses us ({code}). Check AWS_ENDPOINT_URL. {advice}") from error
        return f"{endpoint} answers, but these keys may not list its buckets."
    except (BotoCoreError, ValueError) as error:
        raise InputError(
            f"S3 at {endpoint} cannot be reached ({type(error).__name__}). Check the network, AWS_PROFILE, "
            "and that AWS_ENDPOINT_URL is your server's http:// or https:// address."
        ) from error
    return f"{endpoint} takes the credentials."


def probe_disk() -> str:
    """Check the free space of the working folder, of EMBODIA_HOME and of the temporary folder."""
    home_or_parent = next(path for path in (home(), *home().parents) if path.exists())
    folders_by_remedy = {
        "work in another folder": Path.cwd(),
        "set EMBODIA_HOME": home_or_parent,
        "set TMPDIR": Path(tempfile.gettempdir()),
    }
    free = {path: shutil.disk_usage(path).free for path in folders_by_remedy.values()}
    for remedy, path in folders_by_remedy.items():
        if free[path] < _MIN_FREE_BYTES:
            raise InputError(f"{path} has only {free[path] / _GIB:.1f} GiB free. Make room, or {remedy}.")
    amounts = ", ".join(f"{size / _GIB:.0f} GiB in {path}" for path, size in free.items())
    return f"Free: {amounts}."
