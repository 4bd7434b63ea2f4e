import base64
import io
import re

import numpy as np
import pytest
from PIL import Image
from pytest import approx

from embodia.cli.inspect import _data_lines
from embodia.errors import InputError
from embodia.tools.inspect.recordings import inspect
from tests.datasets.helpers import RED, contents, convert, episodes, numbered, sample, write_aloha

STEPS = 250
TIME = np.arange(STEPS)[:, None] / 50


def write_flawed(folder):
    """Five seconds each. Returns the findings that each episode must get, and no others."""
    moving = np.array([numbered(step) for step in range(STEPS)])
    cases = [
        ([], TIME, moving),
        (["frozen_camera"], TIME, moving[np.minimum(np.arange(STEPS), 90)]),
        (["black_camera"], TIME, moving * 0),
        (["idle"], np.clip(TIME, 0, 2), moving[np.minimum(np.arange(STEPS), 100)]),
        (["jump"], TIME + 2 * (TIME == 2), moving),
    ]
    for number, (_, time, pictures) in enumerate([*cases, cases[0]]):
        generator = np.random.default_rng(number % 5)
        joints = np.sin(time + np.arange(14)) + generator.normal(0, 3e-4, (STEPS, 14))
        joints[:, 6] = time[:, 0] > 1  # a gripper may snap shut
        streams = {"action": joints, "observations__qpos": joints, "observations__images__cam_high": pictures}
        write_aloha(folder / f"episode_{number}.hdf5", STEPS, **streams)
    return [names for names, _, _ in cases] + [["duplicate"]]


def test_findings_agree_between_source_data_set_and_copy(tmp_path):
    expected = write_flawed(tmp_path / "aloha")
    out = convert(tmp_path / "aloha", tmp_path / "out", task="Fold").out
    assert [row["findings"] for row in episodes(out)] == expected
    assert [row["findings"] for row in episodes(convert(out, tmp_path / "copy").out)] == expected
    for path, missing in ((out, []), (tmp_path / "aloha", ["empty_task"])):
        summary = inspect(path, out=tmp_path / "page.html")
        found = [{f["name"] for f in summary["findings"] if f["episode"] == n} for n in range(6)]
        assert found == [{*names, *missing} for names in expected]
        assert "  frames   1,500 at 50 Hz" in _data_lines(summary)
        assert (summary["episodes"], summary["frames"], summary["problems"]) == (6, 6 * STEPS, [])


def test_the_page_shows_true_colours_and_text_as_text(tmp_path):
    write_aloha(tmp_path / "<i>aloha/episode_0.hdf5", observations__images__cam_high=np.array([RED] * 6))
    out = convert(tmp_path / "<i>aloha", tmp_path / "<i>out", task="<script>{{ 7 * 7 }}</script>").out
    before = contents(out)
    inspect(out, out=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;{{ 7 * 7 }}" in page
    frames = [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]*)"', page)]
    assert len(frames) == 6 and np.array(frames[0]) == approx(RED, abs=8)
    assert page.count("<polyline") == 2 * 14 and contents(out) == before


def test_the_page_replaces_no_other_file_and_stays_out_of_the_source(tmp_path):
    write_aloha(tmp_path / "aloha/episode_0.hdf5")
    (tmp_path / "mine.html").write_text("mine")
    for page, message in (
        (tmp_path / "mine.html", "did not make it"),
        (tmp_path / "aloha/a.html", "never written"),
    ):
        with pytest.raises(InputError, match=message):
            inspect(tmp_path / "aloha", out=page)


@pytest.mark.parametrize(
    ("name", "problems"),
    [
        ("lerobot-v20-gr1-picknplace", ["0:100", "observation.images.egoview is declared, and 5 of its 5"]),
        (
            "lerobot-v30-cosmos3-droid",
            [
                "0:57639",
                "action.joint_position is declared with the shape []",
                "declared as av1",
                "wrist_image_left",
            ],
        ),
    ],
)
def test_metadata_that_disagrees_with_the_files(tmp_path, name, problems):
    found = " ".join(inspect(sample(name), out=tmp_path / "page.html", limit=1)["problems"])
    assert [problem for problem in problems if problem not in found] == []
