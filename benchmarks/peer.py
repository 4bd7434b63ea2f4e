"""The peer is LeRobot, set up as its own trainer sets it up for Cosmos3."""

import sys
from importlib.util import find_spec


def suit_older_transformers():
    """LeRobot names the classes of its backbone's configs in an attribute that transformers 5.17 ignores."""
    from lerobot.policies.cosmos3.configuration_cosmos3 import Qwen3VLMoTConfig
    from transformers import Qwen3VLConfig

    if not hasattr(Qwen3VLConfig, "sub_configs_defaults"):
        Qwen3VLMoTConfig.sub_configs = Qwen3VLMoTConfig.sub_configs_defaults


def video_backend(root):
    """LeRobot decodes with torchcodec wherever that is installed, so that it is not timed at a handicap."""
    if not find_spec("torchcodec"):
        print("torchcodec is not installed, so LeRobot decodes with PyAV.", file=sys.stderr)
        return "pyav"
    try:
        from torchcodec.decoders import VideoDecoder

        VideoDecoder(next(root.rglob("*.mp4")))
    except Exception:
        sys.exit(
            "LeRobot's fast decoder, torchcodec, does not load. It needs FFmpeg's libraries (install the "
            "package ffmpeg), and a release that suits this torch."
        )
    return "torchcodec"


def open_dataset(root, chunk, fps, cameras, image_transforms=None):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    deltas = {f"observation.images.{camera.name}": [i / fps for i in range(chunk + 1)] for camera in cameras}
    return LeRobotDataset(
        "local/benchmark",
        root=root,
        delta_timestamps=deltas | {"action": [i / fps for i in range(chunk)]},
        image_transforms=image_transforms,
        video_backend=video_backend(root),
        return_uint8=True,
    )


def whole_windows(dataset, chunk):
    """The frames that start a window inside their episode."""
    episodes = dataset.meta.episodes
    ends = zip(episodes["dataset_from_index"], episodes["dataset_to_index"], strict=True)
    return [index for start, end in ends for index in range(start, end - chunk)]
