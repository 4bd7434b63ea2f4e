"""The expected texts are those of NVIDIA's DROID recipe and server."""

from embodia.policies.captions import captions
from embodia.policies.cosmos3.transforms.prompt import PromptForm, framing

LAYOUT = (
    "This video contains concatenated views from multiple camera perspectives. The top row is from the "
    "wrist-mounted camera. The bottom row contains two horizontally concatenated third-person perspective "
    "views of the scene from opposite sides, with the robot visible."
)


def droid(form):
    return PromptForm(form, framing(["wrist", "exterior", "exterior"]), (544, 736), fps=15, chunk=32, rows=33)


def test_the_json_form():
    assert droid("json")("Open it", 4) == (
        '{"cinematography": {"framing": "' + LAYOUT + '"}, "actions": [{"time": "0:00-0:02", '
        '"description": "Open it.", "idle_frame": "4 out of 33."}], "duration": "2s", "fps": 15.0, '
        '"resolution": {"H": 544, "W": 736}, "aspect_ratio": "4,3"}'
    )
    assert "idle_frame" not in droid("json")("Open it", None)
    assert droid("json")("", 0) == ""


def test_the_plain_form():
    assert droid("plain")("Open it!", 0) == (
        f"Open it! {LAYOUT} The video is 2.0 seconds long and is of 15 FPS. "
        "This video is of 544x736 resolution."
    )


def test_droids_wordings():
    assert captions("open it |  | pull it ") == ["open it", "pull it"]
    assert captions(" |  | ") == captions("") == [""]
