"""This module decodes JPEG and PNG files to what a viewer shows."""

import io
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode

_PNG_SIGNATURE = b"\x89PNG"
_PNG_PIXEL_FORMAT = slice(24, 26)  # the header's bits per sample and colour type
_GREY_16_BITS = bytes([16, 0])
_UPRIGHT = 1  # as an EXIF orientation
# RoboTwin puts this comment into a JPEG file whose red and blue are not swapped.
_RGB_MARKER = ("COM", b"XPL-RGB1")


class KnownRgb(np.ndarray):
    """This array is a picture whose file says that it is RGB, so a card's `colour` does not apply to it."""


class FromBgr(np.ndarray):
    """This array is a picture that its reader took for BGR and put in RGB order. A card may overrule that."""


def from_bgr(picture: np.ndarray) -> np.ndarray:
    """Put a picture that its format stores as BGR in RGB order, unless its own file says that it is RGB."""
    return picture if isinstance(picture, KnownRgb) else picture[..., ::-1].view(FromBgr)


def is_depth(data: bytes) -> bool:
    """Tell from its first 26 bytes whether an image file is a 16-bit grey PNG, which holds depth."""
    return data.startswith(_PNG_SIGNATURE) and data[_PNG_PIXEL_FORMAT] == _GREY_16_BITS


def decode(data: bytes) -> np.ndarray:
    """Decode a JPEG or PNG file to upright sRGB, uint8 [height, width, 3]."""
    if is_depth(data):
        raise BadEpisode(
            "a picture is a 16-bit grey PNG, which holds depth. Leave its camera out of the card."
        )
    image = _open(data)
    is_marked = _RGB_MARKER in getattr(image, "applist", ())
    if image.getexif().get(ExifTags.Base.Orientation, _UPRIGHT) != _UPRIGHT:
        image = ImageOps.exif_transpose(image)
    picture = np.asarray(_to_srgb(image))
    return picture.view(KnownRgb) if is_marked else picture


def size(data: bytes) -> tuple[int, int]:
    """Return the width and the height that a JPEG or PNG file stores, without decoding it."""
    return _open(data).size


def _open(data: bytes) -> Image.Image:
    """Read an image file's header, and refuse the file if it is too large to decode."""
    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG"])
    except Image.DecompressionBombError as error:
        raise BadEpisode(f"a picture is over the limit of {limits.LONGEST_SIDE} pixels a side.") from error
    except Image.UnidentifiedImageError as error:
        raise BadEpisode("a picture is neither JPEG nor PNG, or is damaged.") from error
    limits.check_picture(*image.size)
    return image


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = _on_black(image.convert("RGBA"))
    elif image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    transform = _profile_transform(profile, image.mode) if profile else None
    if transform:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_black(image: Image.Image) -> Image.Image:
    """Lay an RGBA image on black. Alpha that is zero throughout is a renderer's padding, and is ignored."""
    alpha = image.getchannel("A")
    if alpha.getbbox() is None:
        return image.convert("RGB")
    background = Image.new("RGB", image.size)
    background.paste(image, mask=alpha)
    return background


@lru_cache(maxsize=8)
def _profile_transform(profile_bytes: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from an ICC profile to sRGB, or None if the pixels are shown as they are."""
    try:
        profile = ImageCms.getOpenProfile(io.BytesIO(profile_bytes))
        if ImageCms.getProfileDescription(profile).startswith("sRGB"):
            return None
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # viewers too ignore a profile that is damaged or does not fit the pixels
        return None
