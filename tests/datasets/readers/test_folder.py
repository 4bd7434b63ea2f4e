import numpy as np
import pandas as pd
import pytest
from pytest import approx

from embodia.errors import InputError
from tests.datasets import helpers
from tests.datasets.helpers import (
    column,
    episodes,
    numbered,
    numbers_shown,
    open_in_lerobot,
    reasons,
    write_video,
)

CARD = """
format: folder
robot: arm
fps: 10
cameras: [{name: front, source: front}]
state: [{name: arm, meaning: joint_position, source: table, names: [q1, q2]}]
action: [{name: arm, meaning: joint_position, source: table, names: [cmd]}]
"""
CLEAN = "time,q1,q2,cmd,force\n0.0,0.25,-1.5,1.125,3\n0.1,0.5,-1e-3,2.5,4\n0.2,0.75,1234.5,3.0,5\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1234,5", "1.234,5"),
    "quoted decimal commas": '"' + GERMAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "thousands with spaces": GERMAN.replace("1234,5", "1\N{NO-BREAK SPACE}234,5"),
    "full-width digits": CLEAN.replace("5", "\N{FULLWIDTH DIGIT FIVE}"),
    "tabs": GERMAN.replace(";", "\t"),
    "byte order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "letter case": CLEAN.upper(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": "Run 7, left arm\n" + CLEAN,
    "padded title with a number": "Run;7;;;\n;;;;\n" + GERMAN,
    "excel's hint": "sep=;\n" + GERMAN,
    "units": CLEAN.replace("force\n", "force\ns,rad,rad,rad,N\n"),
    "crlf and spaces": CLEAN.replace("\n", " \r\n").replace(",", " , "),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "minus sign": CLEAN.replace(",-", ",\N{MINUS SIGN}"),
}


def write_episode(folder, table=CLEAN, frames=3, fps=10):
    write_video(folder / "front.mp4", [numbered(step) for step in range(frames)], fps)
    (folder / "log.csv").write_bytes(table if isinstance(table, bytes) else table.encode())


@pytest.fixture
def card(tmp_path):
    (tmp_path / "card.yaml").write_text(CARD)
    return str(tmp_path / "card.yaml")


def without_sources(root):
    """The same but for where each episode came from."""
    files = {
        name: data for name, data in helpers.contents(root).items() if not name.startswith("meta/episodes")
    }
    return files, [row | {"source": None} for row in episodes(root)]


def test_a_clean_table(tmp_path, convert, card):
    write_episode(tmp_path / "logs/1")
    (tmp_path / "logs/1/task.txt").write_text("把杯子拿起来\n", encoding="utf-8-sig")
    data = open_in_lerobot(convert(tmp_path / "logs", card=card).out)
    assert (data[2]["observation.state"].tolist(), data[2]["action"]) == ([0.75, 1234.5], 3)
    assert (data[2]["extra.table.force"], data[2]["task"]) == (5, "把杯子拿起来")
    assert numbers_shown(data, "front") == [0, 1, 2]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_saved_another_way_gives_the_same_data_set(tmp_path, convert, card, variant):
    write_episode(tmp_path / "clean/1")
    write_episode(tmp_path / "other/1", VARIANTS[variant])
    clean, other = (convert(tmp_path / name, f"{name}-out", card=card).out for name in ("clean", "other"))
    assert without_sources(other) == without_sources(clean)


@pytest.mark.parametrize("name", ["with spaces", "[stage 2] (a) {b} *", "机器人 数据", "100%25#?"])
def test_so_does_any_path(tmp_path, convert, card, name):
    write_episode(tmp_path / "clean/1")
    write_episode(tmp_path / name / name)
    clean, other = (convert(tmp_path / n, f"{n} out", card=card).out for n in ("clean", name))
    assert without_sources(other.rename(tmp_path / "moved")) == without_sources(clean)


def test_parquet_tables_and_videos_side_by_side(tmp_path, convert, card):
    for n in (1, 10, 2):
        write_video(tmp_path / f"logs/ep{n}_Front.mkv", [numbered(n)] * 3)
        table = pd.DataFrame({"Q1": [n] * 3, "q2": 0.5, "cmd": 1.5, "wrench": [[1.0, 2.0]] * 3})
        table.to_parquet(tmp_path / f"logs/ep{n}.parquet")
    data = open_in_lerobot(convert(tmp_path / "logs", card=card).out)
    assert (
        numbers_shown(data, "front", [0, 3, 6])
        == [data[i]["observation.state"][0] for i in (0, 3, 6)]
        == [1, 2, 10]
    )
    assert data[0]["extra.wrench"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (CLEAN.replace("2.5", "n/a"), "line 3 holds 'n/a', which is no number"),
        (CLEAN[:-8], "line 4 holds an empty cell"),
        (CLEAN.replace("cmd", "cmdd"), "no column 'cmd'. Did you mean 'cmdd'?"),
        (CLEAN + "0.3,1,1,1,1\n", "'table' has 4, 'front' has 3"),
        (CLEAN.replace("0.5", "0,5"), "has 6 cells, and the header 5"),
        ("q1\tq2\tcmd\n" + "1,234\t2\t3\n" * 3, "'1,234' in its table may be a fraction or thousands"),
        ("", "no row of numbers"),
    ],
)
def test_a_bad_table_is_set_aside_with_the_cause(tmp_path, convert, card, table, reason):
    write_episode(tmp_path / "logs/1", table)
    write_episode(tmp_path / "logs/2")
    [given] = reasons(convert(tmp_path / "logs", card=card))
    assert reason in given


def test_a_faster_table_is_aligned_by_the_time_column_that_the_draft_names(tmp_path, convert):
    table = "Time,cmd\n" + "".join(f"{5000 + 7 * row},{7 * row}\n" for row in range(280))
    write_episode(tmp_path / "logs/1", table, frames=20)
    write_episode(tmp_path / "logs/2", table, frames=12)
    with pytest.raises(InputError, match="draft"):
        convert(tmp_path / "logs")
    draft = tmp_path / "out.card.yaml"
    draft.write_text(
        draft.read_text().replace("source: FILL_IN", "source: table").replace("[FILL_IN]", "[cmd]")
    )
    result = convert(tmp_path / "logs", card=str(draft))
    assert column(result.out, "action") == approx(100 * np.arange(20))
    assert "disagree in length" in reasons(result)[0]
