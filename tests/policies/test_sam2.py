"""transformers' tracking of a whole video is the judge of ours, which holds one frame at a time."""

import gc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    Sam2ImageProcessor,
    Sam2VideoModel,
    Sam2VideoProcessor,
    Sam2VideoVideoProcessor,
)

from embodia.datasets.clicks import Click
from embodia.errors import InputError
from embodia.platform import devices
from embodia.policies import sam2
from tests.tiny_sam2 import SIDE, write_sam2

CPU = torch.device("cpu")
SIZE = (40, 56)
ARM = [Click(frame=0, x=0.25, y=0.5), Click(frame=0, x=0.75, y=0.25, inside=False)]
CUBE = [Click(frame=0, x=0.5, y=0.75)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_sam2(tmp_path_factory.mktemp("sam2"))


@pytest.fixture(scope="module")
def tracker(folder):
    return sam2.Tracker(folder, CPU, SIDE)


def video(frames, seed=0):
    return np.random.default_rng(seed).integers(256, size=(frames, *SIZE, 3), dtype=np.uint8)


def theirs(folder, pictures, clicks):
    """The last frame's logits and all masks, of one object in a video whose first frame is clicked."""
    size = {"height": SIDE, "width": SIDE}
    processor = Sam2VideoProcessor(Sam2ImageProcessor(size=size), Sam2VideoVideoProcessor(size=size))
    session = processor.init_video_session(pictures)
    points = [[click.x * SIZE[1], click.y * SIZE[0]] for click in clicks]
    labels = [int(click.inside) for click in clicks]
    processor.add_inputs_to_inference_session(session, 0, 0, [[points]], [[labels]])
    outputs = Sam2VideoModel.from_pretrained(folder).propagate_in_video_iterator(session, start_frame_idx=0)
    logits = [output.pred_masks for output in outputs]
    return logits[-1], np.array([processor.post_process_masks([one], [SIZE])[0][0, 0] for one in logits])


def ours(tracker, pictures, objects):
    """Each object's last logits, which show a fault in the memory more finely, and all masks."""
    logits = []
    with tracker._model.register_forward_hook(lambda _, __, output: logits.append(output.pred_masks)):
        masks = np.array(list(tracker.track(pictures, objects)))
    return logits[-len(objects) :], masks.swapaxes(0, 1)


def test_two_objects_are_followed_as_in_the_whole_video_beyond_the_models_memory(folder, tracker):
    pictures = video(19)
    logits, masks = ours(tracker, pictures, [[sam2.Prompt(pictures[0], clicks, 0)] for clicks in (ARM, CUBE)])
    assert (logits[0] - logits[1]).abs().max() > 1e-3
    for number, clicks in enumerate((ARM, CUBE)):
        expected_logits, expected_masks = theirs(folder, pictures, clicks)
        torch.testing.assert_close(logits[number], expected_logits, atol=1e-4, rtol=0)
        assert 0.05 < expected_masks.mean() < 0.95 and (masks[number] != expected_masks).mean() < 1e-4


def test_a_picture_from_another_episode_serves_as_if_the_video_began_with_it(folder, tracker):
    other, pictures = video(1, seed=1), video(15)
    (logits,), _ = ours(tracker, pictures, [[sam2.Prompt(other[0], ARM, None)]])
    expected, _ = theirs(folder, np.concatenate([other, pictures]), ARM)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_a_later_click_gives_its_own_frames_mask(folder, tracker):
    pictures = video(4)
    prompts = [sam2.Prompt(pictures[0], ARM, 0), sam2.Prompt(pictures[3], CUBE, 3)]
    (logits,), _ = ours(tracker, pictures, [prompts])
    torch.testing.assert_close(logits, theirs(folder, pictures[3:], CUBE)[0], atol=1e-4, rtol=0)


def test_the_masks_are_much_the_same_in_a_gpus_precision(folder, tracker, monkeypatch):
    monkeypatch.setattr(devices, "inference_dtype", lambda _: torch.bfloat16)
    pictures = video(3)
    objects = [[sam2.Prompt(pictures[0], ARM, 0)]]
    (logits,), rounded = ours(sam2.Tracker(folder, CPU, SIDE), pictures, objects)
    assert logits.dtype == torch.bfloat16
    assert (rounded != ours(tracker, pictures, objects)[1]).mean() < 0.05


def test_the_tensors_that_are_held_do_not_grow_with_the_video(tracker):
    pictures = video(22)
    counts = []
    for frame, _ in enumerate(tracker.track(pictures, [[sam2.Prompt(pictures[0], ARM, 0)]])):
        if frame in (18, 21):
            gc.collect()
            counts.append(sum(type(held) is torch.Tensor for held in gc.get_objects()))
    assert counts[1] <= counts[0]


def test_another_model_or_a_partial_one_is_refused(folder, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "sam"}')
    tensors = load_file(folder / "model.safetensors")
    del tensors["no_object_pointer"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="does not hold SAM 2's video model"):
        sam2.check_model(tmp_path)
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with pytest.raises(InputError, match="lacks the tensor no_object_pointer"):
        sam2.Tracker(tmp_path, CPU, SIDE)
