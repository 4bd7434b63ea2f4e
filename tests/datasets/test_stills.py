"""A JPEG or PNG file must decode to what a viewer shows."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms
from pytest import approx

from embodia.datasets import stills
from embodia.datasets.episode import BadEpisode
from tests.datasets.videos import colours_of, quarters

SCENE = quarters()


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_as_opencv_does(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(SCENE), "JPEG", exif=exif)
    expected = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert stills.decode(data).shape == expected.shape
    assert colours_of(stills.decode(data)) == approx(colours_of(expected), abs=2)


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("P", "PNG"), ("RGBA", "PNG")])
def test_other_modes_become_rgb(mode, format):
    image = Image.fromarray(SCENE).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert colours_of(stills.decode(saved(image, format))) == approx(colours_of(SCENE), abs=3)


def test_transparent_pixels_lie_on_black_unless_all_are():
    pixels = np.array([[(200, 100, 50, 255), (200, 100, 50, 128), (200, 100, 50, 0)]], np.uint8)
    assert stills.decode(saved(Image.fromarray(pixels))).tolist() == [
        [[200, 100, 50], [100, 50, 25], [0] * 3]
    ]
    assert stills.decode(saved(Image.fromarray(pixels[:, 2:]))).tolist() == [[[200, 100, 50]]]


def test_16_bit_colour_is_scaled_and_16_bit_grey_is_depth():
    colour = cv2.imencode(".png", SCENE[..., ::-1].astype(np.uint16) * 257)[1].tobytes()
    depth = cv2.imencode(".png", np.full((4, 4), 900, np.uint16))[1].tobytes()
    assert np.array_equal(stills.decode(colour), SCENE)
    assert stills.is_depth(depth) and not stills.is_depth(colour)
    with pytest.raises(BadEpisode, match="holds depth"):
        stills.decode(depth)


def test_a_colour_profile_is_applied_and_a_damaged_one_is_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # In this profile, the first channel has the colour of sRGB's blue, and the third that of its red.
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for profile, expected in [(srgb, SCENE), (swapped, SCENE[..., ::-1]), (srgb[:50], SCENE)]:
        picture = stills.decode(saved(Image.fromarray(SCENE), icc_profile=profile))
        assert colours_of(picture) == approx(colours_of(expected), abs=1)
