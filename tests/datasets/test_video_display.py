"""Training and LeRobot must see what a player shows, after `ingest` and where a video lies."""

import json
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from pytest import approx

from embodia.datasets import pictures
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import BadEpisode
from embodia.datasets.video import decoding
from embodia.datasets.video.clip import Clip
from embodia.datasets.windows import Span
from embodia.errors import InputError
from tests.datasets import helpers, videos
from tests.datasets.videos import FRAMES, colours_of, quarters

SCENE = quarters()
PQ, HLG, BT2020 = 16, 18, 9
# From ITU-R BT.2087.
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


@pytest.fixture
def video(tmp_path):
    (tmp_path / "rec").mkdir()
    return tmp_path / "rec/front.mp4"


def ingest(video, rows=FRAMES, **options):
    card = videos.write_table(video.parent, rows)
    return helpers.convert(video.parent, video.parent.parent / "out", card=card, task="T", **options).out


def trained_on(root, episode=0):
    dataset = Dataset(root)
    return Span(dataset, episode, 0, dataset.lengths[episode] - 1).pictures("front")


def clip_of(path):
    return Clip(path.name, lambda: path.open("rb"))


def assert_shown_as(expected, video, tolerance=6):
    """Checks the stored video in three decoders, and then the original in the stored one's place."""
    root = ingest(video)
    stored = helpers.video_of(root, "front")
    with av.open(str(stored)) as container:  # as LeRobot decodes
        ignoring_tags = next(container.decode(video=0)).to_ndarray(format="rgb24")
    seen = [trained_on(root)[-1], ignoring_tags, videos.as_opencv_shows(stored)[0]]
    stored.write_bytes(video.read_bytes())
    for picture in [*seen, trained_on(root)[-1]]:
        assert picture.shape == expected.shape
        assert colours_of(picture) == approx(colours_of(expected), abs=tolerance)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "bits"), [(1, 8), (6, 8), (9, 8), (1, 10), (6, 10)])
def test_matrix_and_range(video, matrix, bits, full_range):
    assert_shown_as(SCENE, videos.write(video, SCENE / 255, matrix, full_range=full_range, bits=bits))


def test_full_range_that_the_pixel_format_does_not_tell(video):
    assert_shown_as(SCENE, videos.write(video, SCENE / 255, 6, full_range=True, codec="libsvtav1"))


@pytest.mark.parametrize(("matrix", "full_range"), [(2, False), (6, False), (6, True)])
def test_bt601_is_copied_and_decoded_as_pyav_does(video, matrix, full_range):
    noise = np.random.default_rng(0).random((48, 64, 3))
    root = ingest(videos.write(video, noise, matrix, full_range=full_range))
    assert helpers.packets(helpers.video_of(root, "front")) == helpers.packets(video)
    with av.open(str(video)) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert np.array_equal(trained_on(root), expected)


def test_scaled_video_has_true_colours_statistics_and_tags(video):
    root = ingest(videos.write(video, SCENE / 255, 1), overrides={"pictures.height": 24})
    assert colours_of(trained_on(root)[0]) == approx(colours_of(SCENE), abs=6)
    statistics = json.loads((root / "meta/stats.json").read_text())["observation.images.front"]
    assert np.ravel(statistics["mean"]) * 255 == approx(SCENE.mean(axis=(0, 1)), abs=3)
    with av.open(str(helpers.video_of(root, "front"))) as container:
        assert container.streams.video[0].colorspace == 6


def pq(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(nits):
    luminance = (nits / 1000 @ [0.2627, 0.6780, 0.0593])[..., None]
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


def sdr(nits):
    return 1.055 * (nits / 203) ** (1 / 2.4) - 0.055


@pytest.mark.parametrize(("transfer", "curve"), [(PQ, pq), (HLG, hlg), (1, sdr)])
def test_hdr_and_wide_gamut_come_out_as_srgb(video, transfer, curve):
    nits = 203 * ((SCENE / 255 + 0.055) / 1.055) ** 2.4 @ BT709_TO_BT2020.T
    videos.write(video, curve(nits), BT2020, bits=10, color_trc=transfer, color_primaries=BT2020)
    assert_shown_as(SCENE, video, tolerance=10)  # narrowing the gamut magnifies rounding in dark channels


def test_hdr_highlights_are_rolled_off_and_not_clipped(video):
    nits = np.array([[100, 203], [400, 4000]]).repeat(24, axis=0).repeat(32, axis=1)
    videos.write(video, pq(np.dstack([nits] * 3)), BT2020, bits=10, color_trc=PQ, color_primaries=BT2020)
    greys = colours_of(next(iter(clip_of(video))))[..., 1].ravel()
    assert greys[0] == approx(186, abs=3) and 235 < greys[1] < greys[2] < greys[3]


ORIENTATIONS = {
    (0, 1, -1, 0): lambda picture: np.rot90(picture, -1),
    (-1, 0, 0, -1): lambda picture: np.rot90(picture, 2),
    (0, -1, 1, 0): np.rot90,
    (-1, 0, 0, 1): np.fliplr,
    (1, 0, 0, -1): np.flipud,
    (0, 1, 1, 0): lambda picture: picture.swapaxes(0, 1),
    (0, -1, -1, 0): lambda picture: np.rot90(picture, 2).swapaxes(0, 1),
}


@pytest.mark.parametrize("matrix", ORIENTATIONS, ids=str)
def test_display_matrix(video, matrix):
    videos.set_display_matrix(videos.write(video, SCENE / 255), *matrix)
    expected = ORIENTATIONS[matrix](SCENE)
    if np.linalg.det(np.reshape(matrix, (2, 2))) > 0:  # OpenCV does not mirror
        assert colours_of(videos.as_opencv_shows(video)[0]) == approx(colours_of(expected), abs=6)
    assert_shown_as(expected, video)


def test_a_slanted_video_is_refused(video):
    videos.set_display_matrix(videos.write(video, SCENE / 255), 0.866, 0.5, -0.5, 0.866)
    with pytest.raises(InputError, match="turned by 30 degrees"):
        ingest(video)


@pytest.mark.parametrize(("aspect", "width"), [(Fraction(3, 2), 96), (Fraction(1281, 1280), 64)])
def test_pixels_are_made_square(video, aspect, width):
    assert_shown_as(quarters(48, width), videos.write(video, SCENE / 255, sample_aspect_ratio=aspect))


def test_a_data_set_that_declares_the_unturned_size_trains_upright(video):
    root = ingest(videos.write(video, SCENE / 255))
    videos.set_display_matrix(helpers.video_of(root, "front"), 0, 1, -1, 0)
    picture = trained_on(root)[0]
    assert picture.shape == (64, 48, 3)
    assert colours_of(picture) == approx(colours_of(np.rot90(SCENE, -1)), abs=6)


def test_a_video_that_is_turned_unlike_the_others_is_letterboxed(video):
    videos.set_display_matrix(videos.write(video, SCENE / 255), 0, 1, -1, 0)
    out = decoding.frame_buffer(1, 48, 64)
    decoding.decode(video, 0, 10, out)
    assert not out[0, :, :14].any() and not out[0, :, 50:].any()
    assert colours_of(out[0, :, 14:50]) == approx(colours_of(np.rot90(SCENE, -1)), abs=6)


@pytest.mark.parametrize(("degrees", "corner"), [(90, (0, 1)), (180, (1, 1)), (270, (1, 0))])
def test_a_card_turns_clockwise_before_it_scales(video, degrees, corner):
    overrides = {"cameras.front.rotate": degrees, "pictures.height": 48}
    picture = trained_on(ingest(videos.write(video, SCENE / 255), overrides=overrides))[0]
    assert picture.shape == ((48, 64, 3) if degrees == 180 else (48, 36, 3))
    assert colours_of(picture)[corner] == approx((220, 30, 30), abs=6)


def write_joined(video, *scenes):
    """Writes a raw H.264 stream, whose size changes with each scene."""
    part = video.parent.parent / "part.h264"
    video.write_bytes(b"".join(videos.write(part, scene / 255).read_bytes() for scene in scenes))


def test_a_change_of_resolution_is_scaled_away(video):
    write_joined(video, SCENE, quarters(96, 128))
    shown = trained_on(ingest(video, 2 * FRAMES))
    assert shown.shape == (2 * FRAMES, *SCENE.shape)
    assert colours_of(shown[-1]) == approx(colours_of(SCENE), abs=6)


def test_a_change_of_shape_is_refused(video):
    write_joined(video, SCENE, quarters(64, 48))
    with pytest.raises(InputError, match=f"changes its size at step {FRAMES}"):
        ingest(video, 2 * FRAMES)


def test_frames_that_an_edit_list_hides_are_left_out(video):
    helpers.write_video(video, [helpers.numbered(step) for step in range(12)], bf="0")
    data = bytearray(video.read_bytes())
    # The edit lasts 600 ms, and starts 300 ms into the track, whose clock runs at 10,240 Hz.
    struct.pack_into(">2i", data, data.rindex(b"elst") + 12, 600, 3072)
    video.write_bytes(data)
    assert [helpers.number_in(picture) for picture in trained_on(ingest(video))] == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(("suffix", "codec"), [(".mp4", "libx264"), (".avi", "mpeg4")])
def test_a_variable_frame_rate_keeps_its_times(video, suffix, codec):
    steps = [0, 1, 2, 5, 6, 9]
    path = video.with_suffix(suffix)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10, width=48, height=32)
        for step in steps:
            frame = av.VideoFrame.from_ndarray(helpers.numbered(step), "rgb24")
            frame.pts = step
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    clip = clip_of(path)
    assert clip.times == approx(np.array(steps) / 10)
    picked = pictures.pick(clip, [1, 1, 3, 5, 6])
    assert [helpers.number_in(pictures.rgb(picture)) for picture in picked] == [1, 1, 5, 9]


def test_a_video_that_declares_a_huge_size_is_refused_by_ingest_and_training(video):
    root = ingest(videos.write(video, SCENE / 255))
    data = bytearray(video.read_bytes())
    struct.pack_into(">2H", data, data.rindex(b"avc1") + 28, 65535, 65535)  # the most that MP4 can say
    helpers.video_of(root, "front").write_bytes(data)
    video.write_bytes(data)
    with pytest.raises(BadEpisode, match="65535x65535, over the limit of 8192"):
        clip_of(video)
    with pytest.raises(decoding.DamagedVideo, match="65535x65535, over the limit of 8192"):
        trained_on(root)


def test_a_data_set_that_declares_a_huge_size_is_refused_before_memory_is_taken(video):
    root = ingest(videos.write(video, SCENE / 255))
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["observation.images.front"]["shape"] = [100_000, 100_000, 3]
    (root / "meta/info.json").write_text(json.dumps(info))
    with pytest.raises(InputError, match=r"100000x100000.* limit of 8,?192"):
        Dataset(root).picture_size("front")


def test_a_16_bit_grey_video_is_depth(video):
    path = video.with_suffix(".mkv")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=10, width=64, height=48, pix_fmt="gray16le")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64), 900, "u2"), "gray16le")))
        container.mux(stream.encode())
    with pytest.raises(BadEpisode, match="holds depth"):
        clip_of(path)
