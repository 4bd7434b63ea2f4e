"""This module brings HDR and wide-gamut pictures to sRGB, which is what an ordinary screen shows.

The curves are those of ITU-R BT.2100, and HDR's reference white is that of BT.2408. Light is counted in
units of that white. Tags are numbered as in ITU-T H.273.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from PIL import Image, ImageFilter

_PQ = 16
_HLG = 18
_LINEAR = 8

_WHITE_NITS = 203
_PQ_PEAK_NITS = 10_000
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_BT2020_LUMINANCE = (0.2627, 0.6780, 0.0593)
_KNEE = 0.75  # HDR light up to this stays as it is, and all above it is squeezed in below 1
_TABLE_SIZE = 65  # points along each channel, which is the most that Pillow takes

# Each of these holds the CIE xy of red, green, blue and white.
type _Primaries = tuple[tuple[float, float], ...]
_D65 = (0.3127, 0.3290)
_BT709: _Primaries = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06), _D65)
_P3: _Primaries = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060), _D65)
_BT2020: _Primaries = ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), _D65)
# The primaries of BT.601 are so near to BT.709's that they are taken for them.
_WIDE_PRIMARIES = {9: _BT2020, 11: _P3, 12: _P3}


def is_needed(transfer: int, primaries: int) -> bool:
    """Tell whether RGB with these tags would look wrong if it were shown as it is."""
    return transfer in _TO_LIGHT or primaries in _WIDE_PRIMARIES


def to_srgb(picture: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert RGB uint8 [height, width, 3] that has these tags to sRGB."""
    return np.asarray(Image.fromarray(picture).filter(_lookup_table(transfer, primaries)))


@cache
def _lookup_table(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    levels = np.linspace(0, 1, _TABLE_SIZE)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")  # red changes fastest
    signal = np.stack([red, green, blue], axis=-1).reshape(-1, 3)
    light = _TO_LIGHT.get(transfer, _srgb_to_light)(signal)
    if primaries in _WIDE_PRIMARIES:
        light = light @ np.linalg.solve(_to_xyz(_BT709), _to_xyz(_WIDE_PRIMARIES[primaries])).T
    if transfer in (_PQ, _HLG):
        light = _roll_off_highlights(light)
    table = _light_to_srgb(light.clip(0, 1))
    return ImageFilter.Color3DLUT(_TABLE_SIZE, table.astype(np.float32))


def _to_xyz(primaries: _Primaries) -> np.ndarray:
    """Return the matrix that takes linear RGB to CIE XYZ."""
    *colours, white = (np.array([x, y, 1 - x - y]) / y for x, y in primaries)
    matrix = np.stack(colours, axis=1)
    return matrix * np.linalg.solve(matrix, white)


def _roll_off_highlights(light: np.ndarray) -> np.ndarray:
    """Bring each channel below 1, by Reinhard's curve above the knee."""
    excess = np.maximum(light - _KNEE, 0) / (1 - _KNEE)
    return np.minimum(light, _KNEE) + (1 - _KNEE) * excess / (1 + excess)


def _pq_to_light(signal: np.ndarray) -> np.ndarray:
    m1 = 2610 / 16384
    m2 = 2523 / 32
    c1 = 3424 / 4096
    c2 = 2413 / 128
    c3 = 2392 / 128
    root = signal ** (1 / m2)
    return (np.maximum(root - c1, 0) / (c2 - c3 * root)) ** (1 / m1) * _PQ_PEAK_NITS / _WHITE_NITS


def _hlg_to_light(signal: np.ndarray) -> np.ndarray:
    a = 0.17883277
    b = 0.28466892
    c = 0.55991073
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
    luminance = (scene @ np.array(_BT2020_LUMINANCE))[:, None]
    return scene * luminance ** (_HLG_SYSTEM_GAMMA - 1) * _HLG_PEAK_NITS / _WHITE_NITS


def _srgb_to_light(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _light_to_srgb(light: np.ndarray) -> np.ndarray:
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


# A screen shows every other transfer curve as it does sRGB's.
_TO_LIGHT: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    _PQ: _pq_to_light,
    _HLG: _hlg_to_light,
    _LINEAR: lambda signal: signal,
}
