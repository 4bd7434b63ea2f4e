"""Tests YAML that was pasted from a web page or a word processor, and YAML that is too large."""

import pytest

from embodia.errors import InputError
from embodia.eval.suite import Suite
from embodia.platform.config import settings

TEXT = "robot: arm  # ours\ncameras:\n  - {name: top, size: [1, 2]}\nlr: 1e-4\n"
VALUES = {"robot": "arm", "cameras": [{"name": "top", "size": [1, 2]}], "lr": 0.0001}


def read(tmp_path, text):
    (tmp_path / "a.yaml").write_bytes(text.encode())
    return settings.read(tmp_path / "a.yaml")[0]


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace(" ", "\N{NO-BREAK SPACE}"),
        TEXT.replace("\n", "\N{NARROW NO-BREAK SPACE}\n"),
        TEXT.replace(": ", ":\N{IDEOGRAPHIC SPACE}"),
        TEXT.replace(": ", ":\t").replace("\n", "\t\n\t\n"),
    ],
)
def test_any_space_separates(tmp_path, text):
    assert read(tmp_path, text) == VALUES


@pytest.mark.parametrize(
    "value", ["a\u00a0b\u3000c", "\u201cStart\u201d button", "任务\uff1a拿起", "robot\u2019s"]
)
def test_a_text_keeps_its_characters(tmp_path, value):
    assert read(tmp_path, f"plain: {value}\nquoted: '{value}\u200b'") == {
        "plain": value,
        "quoted": f"{value}\u200b",
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("robot: ", "robot:\u200b ", "line 1: .*zero width space"),
        ("lr", "\ufefflr", "line 4: .*U.FEFF"),
        ("top", "\u201ctop\u201d", "line 3: .*left double quotation mark"),
        ("  - ", "  \u2013 ", "line 3: .*en dash"),
        ("  - ", "\t- ", "line 3: it is indented with a tab"),
        ("lr: ", "lr\uff1a", "line 4: .*fullwidth colon"),
        ("ours", "x" * 20_000_000, "over the limit of 1 MB"),
        ("arm", f"[&a {'x' * 100_000}{', *a' * 200}]", "line 1: its aliases"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_what_cannot_be_seen_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, TEXT.replace(old, new))


def test_so_it_is_in_an_override():
    assert settings.parse_overrides(["size=[1,\u00a02]\u00a0"]) == {"size": [1, 2]}
    for assignment in ("\u200bseed=1", "robot=\u2018arm\u2019"):
        with pytest.raises(InputError, match="it holds the character U"):
            settings.parse_overrides([assignment])


def test_a_boolean_is_no_number_among_a_simulators_options(tmp_path):
    (tmp_path / "suite.yaml").write_text("tasks: [maniskill:PickCube-v1]\nsimulator: {steps: true}")
    with pytest.raises(InputError, match=r"line 2: simulator\.steps: give a number"):
        settings.load("suite", tmp_path / "suite.yaml", Suite)
