"""This module follows clicked objects through a video with SAM 2 (Ravi et al. 2024), a frame at a time.

SAM 2 keeps each clicked picture in its memory, and looks for the object by that and by the last few frames.
The picture need not come from the same video, so clicks in one episode can serve another.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor

from embodia.datasets.clicks import Click
from embodia.errors import InputError
from embodia.platform import devices
from embodia.platform.storage.files import read_json

DEFAULT_MODEL = "facebook/sam2.1-hiera-large"
MODEL_FILES = ("config.json", "*.safetensors", "*.safetensors.index.json")
_STRIDES = (4, 8, 16)  # of the picture encoder's three maps of features


@dataclass(frozen=True)
class Prompt:
    """A prompt is a picture with the clicks on one object."""

    picture: np.ndarray  # uint8 [height, width, 3]
    clicks: Sequence[Click]
    frame: int | None  # where the picture comes in the video that is tracked, or None if it does not


def check_model(folder: Path) -> None:
    """Refuse a folder that does not hold SAM 2's video model in transformers' format."""
    config = folder / "config.json"
    is_sam2 = config.is_file() and read_json(config).get("model_type") == "sam2_video"
    if not is_sam2 or not any(folder.glob("*.safetensors")):
        raise InputError(
            f"{folder} does not hold SAM 2's video model for transformers. Give one such as {DEFAULT_MODEL}."
        )


class Tracker:
    """A tracker holds SAM 2, which sees each picture as a square with sides of `resolution` pixels."""

    def __init__(self, folder: Path, device: torch.device, resolution: int) -> None:
        from transformers import Sam2VideoVideoProcessor

        self._device = device
        self._dtype = devices.inference_dtype(device)
        self._model = _load(folder, resolution, self._dtype).to(device)
        self._processor = Sam2VideoVideoProcessor(size={"height": resolution, "width": resolution})
        self._resolution = resolution

    def track(
        self, pictures: Iterable[np.ndarray], objects: Sequence[Sequence[Prompt]]
    ) -> Iterator[np.ndarray]:
        """Yield the masks of each picture, bool [objects, height, width], given each object's prompts."""
        from transformers import Sam2VideoInferenceSession

        # One session for all would demand every object on every clicked picture. These share the features.
        sessions = [
            Sam2VideoInferenceSession(
                inference_device=self._device,
                inference_state_device=self._device,
                video_storage_device=self._device,
                dtype=self._dtype,
            )
            for _ in objects
        ]
        for session in sessions:
            session.cache = sessions[0].cache

        # The clicked pictures come first, as if the video began with them.
        indices = count()
        clicked: list[dict[int | None, int]] = []  # for each object, the index of each frame's prompt
        for session, prompts in zip(sessions, objects, strict=True):
            clicked.append(
                {prompt.frame: self._remember(session, next(indices), prompt) for prompt in prompts}
            )

        for frame, (picture, index) in enumerate(zip(pictures, indices, strict=False)):
            pixels = self._pixels(picture)
            logits = []
            for session, prompt_indices in zip(sessions, clicked, strict=True):
                if frame in prompt_indices:
                    _restart_from_prompt(session, prompt_indices[frame], index)
                logits.append(self._step(session, index, pixels))
            resized = F.interpolate(torch.cat(logits).float(), picture.shape[:2], mode="bilinear")
            yield (resized[:, 0] > 0).cpu().numpy()

    def _remember(self, session: Any, index: int, prompt: Prompt) -> int:
        """Put the object that a prompt marks into the session's memory at `index`, and return that."""
        points = torch.tensor([[click.x, click.y] for click in prompt.clicks]) * self._resolution
        labels = torch.tensor([int(click.inside) for click in prompt.clicks])
        inputs = {"point_coords": points[None, None], "point_labels": labels[None, None]}
        session.add_point_inputs(session.obj_id_to_idx(0), index, inputs)
        session.obj_with_new_inputs = [0]
        self._step(session, index, self._pixels(prompt.picture))
        return index

    def _step(self, session: Any, index: int, pixels: Tensor) -> Tensor:
        """Return the logits of the object's mask in one more frame, [1, 1, rows, columns]."""
        logits = self._model(session, frame_idx=index, frame=pixels).pred_masks
        # transformers keeps 17 MB or more of every frame, though the model reads only the last few again.
        config = self._model.config
        forgotten = index - max(config.num_maskmem, config.max_object_pointers_in_encoder)
        session.output_dict_per_obj[0]["non_cond_frame_outputs"].pop(forgotten, None)
        session.frames_tracked_per_obj[0].clear()
        session.processed_frames.clear()
        return logits

    def _pixels(self, picture: np.ndarray) -> Tensor:
        video = torch.tensor(picture).permute(2, 0, 1)[None]
        batch = self._processor(
            videos=video, input_data_format="channels_first", device=self._device, return_tensors="pt"
        )
        return batch.pixel_values_videos[0, 0]


def _restart_from_prompt(session: Any, prompt_index: int, index: int) -> None:
    """Make a prompt's mask that of the frame at `index`, and forget the frames before, which may be wrong."""
    outputs = session.output_dict_per_obj[0]
    outputs["cond_frame_outputs"][index] = outputs["cond_frame_outputs"].pop(prompt_index)
    outputs["non_cond_frame_outputs"].clear()


def _load(folder: Path, resolution: int, dtype: torch.dtype) -> Any:
    """Load the model for a resolution, on which none of its weights depends."""
    from transformers import Sam2VideoConfig, Sam2VideoModel, logging

    sizes = [[resolution // stride] * 2 for stride in _STRIDES]
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it warns of an old key in Meta's files, which no user can mend
    try:
        config = Sam2VideoConfig.from_pretrained(folder)
        config.image_size = config.prompt_encoder_config.image_size = resolution
        config.vision_config.backbone_feature_sizes = sizes
        config.memory_attention_rope_feat_sizes = sizes[-1]
        model, report = Sam2VideoModel.from_pretrained(
            folder, config=config, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{folder} cannot be loaded ({error}). Download it again.") from error
    finally:
        logging.set_verbosity(verbosity)
    if report["missing_keys"]:  # transformers would go on with random ones
        raise InputError(f"{folder} lacks the tensor {min(report['missing_keys'])}. Download it again.")
    return model
