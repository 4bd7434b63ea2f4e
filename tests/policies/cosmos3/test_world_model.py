"""diffusers' pipeline is the judge of one chunk, and a toy world of how chunks join."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from diffusers import Cosmos3OmniPipeline, UniPCMultistepScheduler
from diffusers.pipelines.cosmos import pipeline_cosmos3_omni as theirs
from PIL import Image

from embodia.embodiment import Camera, Embodiment, Part
from embodia.policies import ChunkPrediction, ChunkRequest, PolicySpec, Robot
from embodia.policies.base_model import BaseModelRef
from embodia.policies.cosmos3.config import MODEL_FILES, RobotSettings
from embodia.policies.cosmos3.define import unnormalised_config
from embodia.policies.cosmos3.settings import Cosmos3Settings
from embodia.policies.cosmos3.transforms.canvas import Canvas
from embodia.policies.cosmos3.world_model import Cosmos3WorldModel
from embodia.stages.imagine.episodes import SourceEpisode, commands_its_state, roll
from tests import robots


def robot_of(embodiment, size, **wanted):
    config = unnormalised_config(RobotSettings(**wanted), embodiment, lambda _: size, "")
    return Robot(name="robot", embodiment=embodiment, convention=config.model_dump())


@pytest.fixture(scope="module")
def pair(models):
    """What diffusers' pipeline can express: one camera, no state, and the ten action values of Bridge."""
    embodiment = robots.LIBERO.model_copy(update={"cameras": (Camera(name="front"),)})
    settings = Cosmos3Settings(chunk=4, sampling_steps=3, guidance=2)
    spec = PolicySpec(
        type="cosmos3",
        settings=settings.model_dump(mode="json"),
        base=BaseModelRef.find(str(models["qwen"]), MODEL_FILES),
        robots=(robot_of(embodiment, (48, 80), domain=7),),
    )
    policy = spec.build(torch.float32)
    policy.load_for_acting(torch.device("cpu"), None, compiled=False)
    pipeline = Cosmos3OmniPipeline.from_pretrained(models["qwen"])
    pipeline.scheduler = UniPCMultistepScheduler.from_config(pipeline.scheduler.config, flow_shift=5.0)
    pipeline.register_to_config(use_native_flow_schedule=True)
    return policy, pipeline


@pytest.mark.parametrize("mode", ["forward_dynamics", "policy", "inverse_dynamics"])
def test_a_chunk_is_sampled_and_decoded_as_by_diffusers(pair, mode, monkeypatch):
    (policy, pipeline), rng = pair, np.random.default_rng(0)
    video = np.stack(list(robots.footage(5, (48, 80), rng)))[: 5 if mode == "inverse_dynamics" else 1]
    actions = rng.normal(size=(4, 10)).astype(np.float32) if mode == "forward_dynamics" else None
    request = ChunkRequest("fold the towel", video.transpose(0, 3, 1, 2), np.zeros(0), actions, (1,))
    model = policy.settings.world_model(policy.spec, 0)
    [prediction] = model.predict(policy, mode, [request])

    def with_idle_count(*arguments, build=pipeline._build_action_json_prompt, **options):
        """NVIDIA's trainer has the field in these modes, and diffusers leaves it out."""
        prompt = json.loads(build(*arguments, **options))
        prompt["actions"][0] |= {} if mode == "inverse_dynamics" else {"idle_frame": "0 out of 4."}
        return json.dumps(prompt)

    drawn = model.sample(policy, mode, request, None)
    noise = iter([torch.tensor(drawn.video_noise)[None], torch.tensor(drawn.row_noise)])
    monkeypatch.setattr(theirs, "randn_tensor", lambda *_, **__: next(noise))
    monkeypatch.setattr(pipeline, "_build_action_json_prompt", with_idle_count)
    condition = theirs.CosmosActionCondition(
        mode,
        chunk_size=4,
        domain_name="bridge_orig_lerobot",
        resolution_tier=256,
        raw_actions=None if actions is None else torch.tensor(actions),
        video=[Image.fromarray(frame) for frame in video],
        view_point="third_person_view",
    )
    expected = pipeline(
        "fold the towel",
        "",
        action=condition,
        fps=20,
        num_inference_steps=3,
        guidance_scale=2,
        use_system_prompt=False,
        output_type="pt",
    )
    if mode != "forward_dynamics":
        np.testing.assert_allclose(prediction.actions, expected.action[0], atol=1e-3)
    if mode != "inverse_dynamics":
        assert expected.video[1:].std() > 0.02
        torch.testing.assert_close(
            torch.tensor(prediction.frames).float(), 255 * expected.video[1:], atol=0.6, rtol=0
        )


def test_what_the_latents_leave_out_is_filled_and_not_stretched_over():
    """DROID's picture has 540 rows, and its latents cover 528."""
    rows = Canvas(3, (360, 640), (544, 736)).complete(torch.arange(528.0)[:, None].expand(1, 3, 528, 640))
    assert rows[0, 0, :, 639].tolist() == [*range(528), *[527] * 12]


@pytest.mark.parametrize("size", [(64, 96), (256, 320)])
@pytest.mark.parametrize("views", [1, 2, 3, 4, 5])
def test_a_canvas_is_cut_back_into_its_cameras(views, size):
    y, x = np.mgrid[:54, :96]
    cameras = [
        np.stack([4 * y, 2 * x, np.full_like(x, 50 * view)], -1).astype(np.uint8) for view in range(views)
    ]
    canvas = Canvas(views, (54, 96), size)
    drawn = canvas.draw([canvas.view(torch.tensor(camera)[None]) for camera in cameras])
    for view, camera in enumerate(cameras):
        piece = canvas.cut(drawn[..., : canvas.content[0], : canvas.content[1]], view, (54, 96))[0].numpy()
        assert np.abs(piece.astype(int) - camera).mean() < 2


# In the toy world, a picture is as bright as the robot's one joint stands.
PLACE, STEP = (Part(name="joint", size=1, meaning=meaning) for meaning in ("joint_position", "joint_delta"))


def toy(mode, action, lengths, **wanted):
    """The real episodes' brightness, what was imagined, and the states that the model was told."""
    robot = Embodiment(robot="toy", fps=10, cameras=(Camera(name="eye"),), state=(PLACE,), action=(action,))
    paths, told = [np.cumsum(np.arange(length) % 5 + 1 + length % 2) for length in lengths], []

    def predict(request):
        told.append(request.state.item())
        seen = request.frames[:, 0, 0, 0].astype(np.float32)
        moves = {"policy": np.full(4, 2), "inverse_dynamics": np.diff(seen)}.get(mode)
        path = seen[0] + np.cumsum(request.actions[:, 0] if moves is None else moves)
        actions = path if action is PLACE else np.diff(path, prepend=seen[0])
        return ChunkPrediction(
            np.tile(path.astype(np.uint8).reshape(4, 1, 1, 1), (3, 16, 16)), actions[:, None]
        )

    def frames_of(path):
        return (np.full((16, 16, 3), level, np.uint8) for level in path)

    reals = [
        SourceEpisode(
            "", (0,), len(p), {"eye": partial(frames_of, p)}, p[:, None], np.diff(p, append=p[-1])[:, None]
        )
        for p in paths
    ]
    model = Cosmos3WorldModel(Cosmos3Settings(chunk=4), robot_of(robot, (16, 16), canvas=(16, 16), **wanted))
    return paths, roll(lambda requests: list(map(predict, requests)), mode, robot, model, reals), told


LENGTHS = [2, 4, 5, 6, 9, 11]


def test_chunks_join_without_a_gap_when_actions_are_given():
    paths, imagined, _ = toy("forward_dynamics", STEP, LENGTHS)
    assert [one.pictures[:, 0, 0, 0].tolist() for one in imagined] == [path.tolist() for path in paths]


def test_every_frame_but_the_last_is_labelled_with_the_action_that_follows_it():
    paths, imagined, _ = toy("inverse_dynamics", STEP, LENGTHS)
    assert [one.actions[:, 0].tolist() for one in imagined] == [np.diff(path).tolist() for path in paths]
    assert imagined[-1].state_frames.tolist() == [0] * 4 + [4] * 4 + [6] * 2


def test_a_policy_goes_on_from_the_state_that_it_commanded_and_never_from_the_real_one():
    _, [imagined], told = toy("policy", PLACE, [10])
    assert imagined.states[:, 0].tolist() == imagined.pictures[:, 0, 0, 0].tolist() == list(range(1, 21, 2))
    assert told == [1, 9, 17]


@pytest.mark.parametrize(("state_row", "frames"), [(True, 4), (False, 10)])
def test_a_policy_that_needs_a_state_which_nothing_predicts_stops_after_one_chunk(state_row, frames):
    _, [imagined], told = toy("policy", STEP, [10], state_row=state_row)
    assert (len(imagined.pictures), len(imagined.actions), imagined.states) == (frames, frames, None)
    assert set(told) == {1}


def test_which_robots_command_their_state():
    unknown = (Part(name="all", size=8, meaning="other"),)
    assert commands_its_state(robots.DROID)
    assert not commands_its_state(robots.LIBERO)
    assert not commands_its_state(robots.DROID.model_copy(update={"state": unknown, "action": unknown}))
