"""Teams' folders reach the plug-in, and what does not fit is refused by name."""

import shutil
import threading

import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy

import embodia
from embodia.checkpoints import pretrained
from embodia.checkpoints.resolve import resolve, starting_point
from embodia.embodiment import Camera, Part
from embodia.errors import InputError
from embodia.platform.storage import hub
from embodia.policies.groot import GrootSettings
from embodia.policies.groot.convention import Convention
from embodia.policies.lerobot import LeRobotSettings
from tests.policies.groot import inputs, tiny


def overrides(keys):
    return {f"policy.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize("layout", ["lerobot", "nvidia"])
def test_a_folder_acts_through_the_public_interface(layout, saved, arm_data):
    """NVIDIA's layout acts in bfloat16, as it does there."""
    folder, keys = saved[layout]
    policy = embodia.load_policy(folder, card=arm_data, overrides=overrides(keys | {"execute": 5}))
    situation = tiny.SITUATIONS[0]
    actions = policy.act(situation.history[0], situation.task, seed=0, step=0)
    assert actions == pytest.approx(np.array(tiny.ORIGINALS[layout]["actions"])[0, :5], abs=0.15)


def test_openpis_client_gets_the_originals_actions_from_a_model_on_the_hub(
    saved, arm_data, tmp_path, monkeypatch
):
    source = saved["lerobot"][0]
    snapshot = tmp_path / ("a" * 40)

    def download(name, revision=None, files=None):
        """Fetch only the files that are asked for, as the hub does."""
        assert (name, revision or snapshot.name) == ("lab/n15", snapshot.name)
        snapshot.mkdir(exist_ok=True)
        for file in (file for pattern in files for file in source.glob(pattern)):
            if not (snapshot / file.name).exists():
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr(hub, "download", download)
    present = tiny.SITUATIONS[0].history[0]
    request = {f"observation/{camera}": picture for camera, picture in present.pictures.items()}
    request |= {"observation/state": present.state, "prompt": inputs.TASKS[0], "seed": 0, "step": 0}
    stop = threading.Event()
    replies = []

    def ask(summary):
        stop.set()
        replies.append(WebsocketClientPolicy(summary["address"]).infer(request))

    embodia.serve("lab/n15", port=0, card=arm_data, ready=ask, stop=stop)
    expected = np.array(tiny.ORIGINALS["lerobot"]["actions"])[0, :8]
    assert replies[0]["actions"] == pytest.approx(expected, abs=1e-4)


def test_each_trainers_output_gives_its_checkpoints_in_order(saved, tmp_path):
    places = {"nvidia": "checkpoint-{}", "lerobot": "checkpoints/{:06}/pretrained_model"}
    for layout, place in places.items():
        for step in (1000, 200):
            shutil.copytree(saved[layout][0], tmp_path / layout / place.format(step))
        claim = pretrained.recognise(tmp_path / layout, first="lerobot")
        assert (claim.type, list(claim.steps.values())) == ("groot-n15", [200, 1000])
        assert starting_point(str(tmp_path / layout), GrootSettings()) == str(claim.last)
    with pytest.raises(InputError, match="is a groot-n15 policy, and the recipe trains lerobot"):
        starting_point(str(tmp_path / "lerobot"), LeRobotSettings(name="groot"))


def test_n17_stays_with_lerobot(tmp_path):
    tiny.write_json(
        tmp_path / "config.json", {"type": "groot", "input_features": {}, "tokenizer_assets_repo": None}
    )
    assert pretrained.recognise(tmp_path, first="groot-n15").type == "lerobot"


def test_a_data_config_can_be_spelt_out_and_changes_the_identity(saved, arm_data, eagle):
    folder, keys = saved["nvidia"]
    own = {"cameras": ["front", "wrist"], "state": tiny.ARM_KEYS, "action": tiny.ARM_KEYS, "eagle": eagle}
    named, spelt, swapped = (
        resolve(str(folder), card=str(arm_data), overrides=overrides(one))[0]
        for one in (keys, own, keys | {"cameras": ["wrist", "front"]})
    )
    assert Convention.of(spelt.spec) == Convention.of(named.spec)
    assert [view.camera for view in Convention.of(swapped.spec).inputs.views] == ["wrist", "front"]
    assert swapped.identity != named.identity
    profile = named.spec.kind.pretrained_profile(named.spec)
    assert profile.action.low[5] == inputs.statistics("action.gripper", 1)["min"][0]


def robot(**changes):
    return tiny.ROBOT.model_copy(update=changes)


def parts(**sizes):
    return tuple(Part(name=name, size=size, meaning="other") for name, size in sizes.items())


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("nvidia", {"data_config": None}, "does not record the data config.*so100_dualcam would fit"),
        ("nvidia", {"data_config": "so100"}, "takes the pictures webcam"),
        ("nvidia", {"embodiment_tag": "gr1"}, "has statistics for new_embodiment"),
        ("nvidia", {"robot": None}, "Add --card"),
        ("nvidia", {"robot": robot(cameras=(Camera(name="a"), Camera(name="wrist")))}, "Say which is front"),
        ("nvidia", {"cameras": ["front"]}, "takes 2 pictures"),
        ("nvidia", {"robot": robot(state=parts(joint=6, gripper=1))}, r"5 single_arm \+ 1 gripper, and the"),
        ("nvidia", {"robot": robot(action=parts(gripper=1, joint=5))}, "Give the card's parts"),
        ("nvidia", {"robot": robot(state=parts(all=6)), "state": ["gripper", "single_arm"]}, "card's parts"),
        ("nvidia", {"robot": robot(action=parts(single_arm=5, gripper=1, base=2))}, "no action for base"),
        ("nvidia", {"state": ["elbow"]}, "The state has no elbow"),
        ("nvidia", {"state": ["single_arm:rotation_6d", "gripper"]}, "forms of a rotation"),
        ("nvidia", {"action": ["single_arm:sin_cos", "gripper"]}, "suits only a state"),
        ("nvidia", {"eagle": "/no/such/folder"}, "set policy.eagle to"),
        (
            "lerobot",
            {"robot": robot(action=parts(joint=7))},
            "6 finite values for action, and the robot has 7",
        ),
        ("lerobot", {"data_config": "so100"}, "comes from LeRobot"),
    ],
)
def test_what_does_not_fit_is_refused(layout, changes, message, saved):
    folder, keys = saved[layout]
    with pytest.raises(InputError, match=message):
        tiny.describe(folder, **keys | changes)


@pytest.mark.parametrize(
    ("layout", "file", "change", "message"),
    [
        ("nvidia", "config.json", lambda it: it["action_head_cfg"].update(use_vlln=False), "use_vlln"),
        ("nvidia", "config.json", lambda it: it["action_head_cfg"].update(hidden_size=8), "has the shape"),
        ("nvidia", "config.json", lambda it: it["backbone_cfg"].update(select_layer=3), "lacks the tensor"),
        (
            "lerobot",
            "policy_preprocessor.json",
            lambda it: it["steps"].append({"class": "a.B"}),
            "has the step",
        ),
        (
            "lerobot",
            "policy_postprocessor.json",
            lambda it: it["steps"][0]["config"].update(normalize_min_max=False),
            "turns off normalize_min_max",
        ),
    ],
)
def test_a_changed_model_is_refused(layout, file, change, message, saved, tmp_path):
    folder, keys = saved[layout]
    tiny.edit_json(shutil.copytree(folder, tmp_path / "copy") / file, change)
    with pytest.raises(InputError, match=message):
        tiny.describe(tmp_path / "copy", **keys)


def test_lerobots_renamed_cameras_are_shown_in_the_order_of_their_new_names(saved, tmp_path):
    folder = shutil.copytree(saved["lerobot"][0], tmp_path / "copy")
    renames = {
        "observation.images.b": "observation.images.front",
        "observation.images.a": "observation.images.wrist",
    }
    tiny.edit_json(
        folder / "policy_preprocessor.json", lambda it: it["steps"][0]["config"].update(rename_map=renames)
    )
    spec = tiny.describe(folder, robot(cameras=tuple(Camera(name=name) for name in "abc")))
    assert [view.camera for view in Convention.of(spec).inputs.views] == ["b", "a"]
    assert [camera.name for camera in spec.robots[0].embodiment.cameras] == ["a", "b"]


def test_the_first_releases_checkpoints_act_without_learnt_tokens(saved, tmp_path, capsys):
    weights = tiny.tensors("nvidia")
    weights["action_head.extra"] = weights.pop("action_head.future_tokens.weight")
    spec = tiny.describe(tiny.write_nvidia(tmp_path, weights=weights), **saved["nvidia"][1])
    assert "such as action_head.extra" in capsys.readouterr().err
    actions = tiny.acting(spec).act(0, tiny.SITUATIONS)
    assert actions == pytest.approx(np.array(tiny.ORIGINALS["nvidia"]["actions_of_first_release"]), abs=1e-4)
