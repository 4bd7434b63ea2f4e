import numpy as np

from embodia.cli import inspect as cli
from embodia.datasets.edits import Edits
from embodia.tools.inspect.recordings import inspect
from tests.datasets.helpers import convert, numbered, write_aloha, write_video


def record(folder, lengths):
    for number, length in enumerate(lengths):
        joints = np.sin(np.linspace(0, 1, length)[:, None] + np.arange(14) + number)
        write_aloha(folder / f"episode_{number}.hdf5", length, action=joints, observations__qpos=joints)
    return folder


def printed(capsys, path, page):
    cli.command(str(path), out=str(page))
    output = capsys.readouterr()
    return output.out + output.err


def test_every_flagged_episode_is_named_and_edits_are_honoured(tmp_path, capsys):
    page = tmp_path / "page.html"
    out = convert(record(tmp_path / "aloha", [30, 30, 5, 30, 30, 30]), tmp_path / "out").out
    Edits().changed({0: {"dropped": True}, 3: {"task": "Wave"}, 4: {"trim": (0, 20)}}).write(out)
    text = printed(capsys, out, page)
    assert "empty_task in 4 of 5 episodes: 1-2,4-5" in text and "aborted in 1 of 5 episodes: 2" in text
    assert f"embodia view {out}" in text and "1-2,4-5" in page.read_text()
    assert inspect(out, out=page)["frames"] == 30 + 5 + 30 + 20 + 30


def test_sound_episodes_are_said_to_be_so(tmp_path, capsys):
    out = convert(record(tmp_path / "aloha", [20, 22, 25]), tmp_path / "out", task="Wave").out
    assert "No findings" in printed(capsys, out, tmp_path / "page.html")


def test_a_table_without_a_card_is_checked_for_jumps(tmp_path):
    for number in range(2):
        time = np.arange(12) / 10
        table = np.column_stack([time, np.sin(time), np.cos(time)])
        table[6, 2] += 2 * number
        write_video(tmp_path / f"rec/{number}/front.mp4", [numbered(step) for step in range(12)])
        np.savetxt(tmp_path / f"rec/{number}/log.csv", table, delimiter=",", header="t,pan,lift", comments="")
    [finding] = inspect(tmp_path / "rec", out=tmp_path / "page.html")["findings"]
    assert (finding["episode"], finding["name"]) == (1, "jump") and "lift" in finding["detail"]
