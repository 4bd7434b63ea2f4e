"""Tests the cells of tables and the encodings of texts, and feeds mutated tables to the parser."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers import csv_table
from embodia.errors import InputError
from tests.datasets.helpers import column, episodes

CARD = """
format: folder
robot: arm
fps: 10
action: [{name: arm, meaning: joint_position, source: table, names: [q]}]
"""
TIMED_CARD = CARD + "time: {source: table, name: time, unit: s}\n"


@pytest.fixture
def ingest(tmp_path, convert):
    def run(table, card=CARD, task=None):
        (tmp_path / "logs").mkdir(exist_ok=True)
        if table is not None:
            (tmp_path / "logs/log.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
        if task:
            (tmp_path / "logs/task.txt").write_bytes(task)
        (tmp_path / "card.yaml").write_text(card, encoding="utf-8")
        return convert(tmp_path / "logs", card=str(tmp_path / "card.yaml")).out

    return run


@pytest.mark.parametrize(
    "times",
    [
        ["2026-03-04T23:59:59.900000", "2026-03-05T00:00:00", "2026-03-05T00:00:00.300000"],
        ["2026-03-29 01:59:59.9+01:00", "2026-03-29 03:00:00+02:00", "2026-03-29T01:00:00.3Z"],
        ["23:59:59.900", "0:00:00.000", "0:00:00.300"],
        ["04/03/2026 10:15:00.0", "04/03/2026 10:15:00.1", "04/03/2026 10:15:00.4"],
        ["0 days 00:00:00", "0 days 00:00:00.100000", "0 days 00:00:00.400000"],
    ],
)
def test_dates_and_times_of_day_are_times(ingest, times):
    table = "time,q\n" + "".join(f"{time},{q}\n" for time, q in zip(times, (0, 1, 4), strict=True))
    assert column(ingest(table, TIMED_CARD), "action") == approx([0, 1, 2, 3, 4])


@pytest.mark.parametrize("kind", [pd.to_datetime, pd.to_timedelta])
def test_so_are_parquets_timestamps(tmp_path, ingest, kind):
    (tmp_path / "logs").mkdir()
    table = pd.DataFrame({"time": kind([5000, 5100, 5400], unit="ms"), "q": [0.0, 1, 4]})
    table.to_parquet(tmp_path / "logs/log.parquet")
    assert column(ingest(None, TIMED_CARD), "action") == approx([0, 1, 2, 3, 4])


def test_dates_need_no_unit(ingest):
    out = ingest("time,q\n10:00:00.0,0\n10:00:00.3,3\n", TIMED_CARD.replace("unit: s", "unit: ms"))
    assert column(out, "action") == approx([0, 1, 2, 3])


@pytest.mark.parametrize(("step", "unit"), [(0.1, "ms"), (100, "s"), (100, "ns"), (1e8, "us")])
def test_a_wrong_unit_of_time_is_named(ingest, step, unit):
    table = "time,q\n" + "".join(f"{row * step},{row}\n" for row in range(30))
    with pytest.raises(InputError, match=r"Mend `time\.unit`"):
        ingest(table, TIMED_CARD.replace("unit: s", f"unit: {unit}"))


def test_a_column_of_dates_does_not_count_for_start(ingest):
    out = ingest("time,q\n10:00:00.0,7\n10:00:00.1,8\n", CARD.replace("names: [q]", "size: 1"))
    assert column(out, "action").tolist() == [7, 8]


@pytest.mark.parametrize("written", ["(1.5) (2.5) 3", "1.5- 2.5- 3", "'-1.5 \u200b-2.5 3"])
def test_negative_numbers_as_spreadsheets_write_them(ingest, written):
    assert column(ingest("q\n" + "\n".join(written.split())), "action").tolist() == [-1.5, -2.5, 3]


@pytest.mark.parametrize(
    "row", ['1,"[0.5, 2, -3]"', "1;[0.5, 2, -3]", "1,[ 0.5  2.  -3. ]", '1,"(0.5, 2, -3)"']
)
def test_a_column_of_lists_is_a_stream(ingest, row):
    card = CARD.replace("source: table, names: [q]", "source: q, size: 3")
    assert column(ingest(f"t{row[1]}q\n{row}\n{row}\n", card), "action").tolist() == [[0.5, 2, -3]] * 2


def test_a_footer_is_no_step(ingest):
    out = ingest("time,q\n0,1\n1,2\nTotal,3\nEnd of log\n")
    assert column(out, "action").tolist() == [1, 2]
    assert "are skipped" in (out / "meta/embodia.json").read_text()


def test_a_comma_in_one_cell_leaves_the_other_columns_alone(ingest):
    assert column(ingest("t\tq\tforce\n0.1\t1.125\t0,5\n0.2\t2.250\t1\n"), "action").tolist() == [1.125, 2.25]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,(1.5)\n1,(2.5)", r"it is text.*line 2 holds '\(1.5\)'"),
        ("0,1 rad\n1,2 rad", "it is text.*line 2 holds '1 rad'"),
        ("0,1\n\n1,#REF!\n2,3", "line 4 holds '#REF!', which is no number"),
        ("0,n/a\n1,2\n2,3", "line 2 holds 'n/a', which is no number"),
        ('0,"[1, 2]"\n1,"[1, 2]"', r"line 2 holds '\[1, 2\]', a list. Give `source: q`"),
        ("04/03/2026 23:59:59.9,1\n05/03/2026 00:00:00.0,2", "'time'.*text.*line 2 holds '04/03/2026"),
        ("10:00:00.0,1\nnoon,2\n10:00:00.2,2", "line 3 holds 'noon', which is no time"),
        ("10:00:00,1\n" * 3 + "10:00:01,2", "its times repeat"),
        ('0,1\n1,2\n2,"3\n3,4\n', "line 4 .* never closed"),
    ],
)
def test_a_cell_that_cannot_be_read_is_quoted_with_its_line(ingest, rows, message):
    with pytest.raises(InputError, match=message):
        ingest(f"time,q\n{rows}", TIMED_CARD)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_task_in_unicode_is_read(ingest, encoding):
    assert episodes(ingest("q\n1\n2", task="拿起杯子\r\n".encode(encoding)))[0]["tasks"] == ["拿起杯子"]


@pytest.mark.parametrize(
    ("text", "encoding"), [("拿起杯子", "gbk"), ("コップ", "cp932"), ("чашку", "cp1251"), ("doré", "cp1252")]
)
def test_a_task_in_a_code_page_is_refused(ingest, text, encoding):
    with pytest.raises(InputError, match=r"log\.csv is not UTF-8"):
        ingest(f"q,task\n1,{text}\n2,{text}".encode(encoding))
    with pytest.raises(InputError, match=r"task\.txt is not UTF-8 text\. Save it as UTF-8"):
        ingest("q\n1\n2", task=text.encode(encoding))


def test_excels_code_page_matters_only_in_a_name_that_the_card_uses(ingest):
    table = "Prüfung\nq,Höhe\n°,m\n1,5\n2,6\n".encode("cp1252")
    with pytest.raises(InputError, match="no column 'Höhe', and its header is not UTF-8"):
        ingest(table, CARD.replace("[q]", "[Höhe]"))
    assert column(ingest(table), "action").tolist() == [1, 2]


SOUND = b'Run 7\ntime,q,pose,task\n10:00:00.0,1.5,"[1, 2]",lift\n10:00:00.1,-2e3,"[3, 4]",lift\n'
PIECES = st.sampled_from([bytes([byte]) for byte in b'",;\t\r\n\0-.:()[]e9 \xff\xfe']) | st.binary(max_size=4)
EDITS = st.lists(st.tuples(st.integers(0, len(SOUND)), st.integers(0, 30), PIECES), max_size=6)


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(EDITS)
def test_a_mutated_table_gives_data_or_a_clear_error(edits):
    data = SOUND
    for position, removed, inserted in edits:
        data = data[:position] + inserted + data[position + removed :]
    try:
        recording = csv_table.read(data, "log.csv")
    except BadEpisode as error:
        assert "table" in str(error) or "log.csv" in str(error)
    else:
        assert recording.describe()
        assert len({len(values) for values in recording.numbers.values()}) <= 1
