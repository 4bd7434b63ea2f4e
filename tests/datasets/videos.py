"""Writes videos with the tags that cameras give them. Their levels are worked out from the ITU's formulas."""

import struct

import av
import cv2
import numpy as np

# Each matrix's tag in ITU-T H.273, with the weights of red and of blue in luma.
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
FRAMES = 6
CARD = """
format: folder
robot: arm
fps: 10
cameras: [{name: front, source: front}]
action: [{name: arm, source: table, names: [q], meaning: joint_position, unit: rad}]
"""


def quarters(height=48, width=64):
    """A picture with another colour in each quarter, so that any turn or mirroring shows."""
    colours = np.array([[(220, 30, 30), (30, 200, 60)], [(40, 60, 210), (128, 128, 128)]], np.uint8)
    return colours.repeat(height // 2, axis=0).repeat(width // 2, axis=1)


def colours_of(picture):
    """The colour in the middle of each quarter."""
    height, width, _ = picture.shape
    return picture[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


def yuv_frame(signal, matrix, full_range, bits):
    """Makes a 4:2:0 frame of R'G'B' between 0 and 1."""
    red_weight, blue_weight = LUMA_WEIGHTS[matrix]
    luma = signal @ [red_weight, 1 - red_weight - blue_weight, blue_weight]
    blue = (signal[..., 2] - luma)[::2, ::2] / (2 - 2 * blue_weight)
    red = (signal[..., 0] - luma)[::2, ::2] / (2 - 2 * red_weight)
    black, luma_span, chroma_span = (0, 255, 255) if full_range else (16, 219, 224)
    planes = (black + luma_span * luma, 128 + chroma_span * blue, 128 + chroma_span * red)
    frame = av.VideoFrame(signal.shape[1], signal.shape[0], "yuv420p" if bits == 8 else "yuv420p10le")
    for plane, levels in zip(frame.planes, planes, strict=True):
        rows = np.frombuffer(plane, np.uint8 if bits == 8 else "<u2").reshape(plane.height, -1)
        rows[:, : plane.width] = np.round(levels * 2 ** (bits - 8))
    return frame


def write(path, signal, matrix=2, *, full_range=False, bits=8, codec="libx264", **tags):
    """Writes a still scene. `tags` are attributes of the codec context."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = yuv_frame(signal, matrix, full_range, bits)
    tags |= {"colorspace": matrix, "color_range": 2 if full_range else 1}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10, options={"crf": "4", "g": "2"})
        stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, frame.format.name
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for number in range(FRAMES):
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def set_display_matrix(path, a, b, c, d):
    """Changes an MP4 file's track header, so that the pixel (x, y) is shown at (ax + cy, bx + dy)."""
    data = bytearray(path.read_bytes())
    fixed_point = [round(value * 2**16) for value in (a, b, 0, c, d)]
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, *fixed_point)
    path.write_bytes(data)


def write_table(folder, rows=FRAMES):
    """Makes the videos in `folder` an episode, and returns its card."""
    (folder / "log.csv").write_text("time,q\n" + "".join(f"{row / 10},{row}\n" for row in range(rows)))
    card = folder.parent / "card.yaml"
    card.write_text(CARD)
    return str(card)


def as_opencv_shows(path):
    capture = cv2.VideoCapture(str(path))
    pictures = []
    while capture.grab():
        pictures.append(capture.retrieve()[1][..., ::-1])
    return pictures
